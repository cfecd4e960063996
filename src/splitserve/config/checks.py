"""Checks one setting's text, and reads the spellings that pydantic's own types do not."""

import re

# Named as people name variables: API_KEY, api_key, key1 or apiKey, but not k3Jd9xQ2.
_VARIABLE = (
    r"[A-Z_][A-Z0-9_]*|[a-z_]+\d*|[a-z][a-z0-9]*(_[a-z0-9]+)+"
    r"|[A-Z]*[a-z]{2,}(_?[A-Z][a-z]{2,})*\d*|\d|env:\w+"
)
_PLAIN = r"[\w .:/@=?$-]*"  # a random secret that has a $ almost always has other symbols too
# What a shell, Kubernetes or a template should have replaced. A key such as pa$$word is none.
_PLACEHOLDER = re.compile(
    r"\$\{\w[\w.:/-]*(:[-?=+][^}]*)?\}|\$\(\w+\)|\{\{.*\}\}|^\$(\{.*\}|\(.+\))$"
    rf"|^({_PLAIN}[-_ .:/@=])?(\$({_VARIABLE})|%\w+%|<[\w .-]+>)([- .:/@]{_PLAIN})?$"
)
_PRINTED_FOR_NOTHING = ("", "null", "none", "nil", "undefined", "~")
_QUOTES = "\"'"  # docker's --env-file leaves them on a value
PLACEHOLDER_ADVICE = "nothing expands a placeholder here, so write the value itself"


def has_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.search(text.strip(_QUOTES)))


def check_expanded(text: str) -> None:
    if has_placeholder(text):
        raise ValueError(PLACEHOLDER_ADVICE)


def check_secret(text: str) -> str:
    check_expanded(text)
    if not re.fullmatch(r"(?! )[ -~]{1,512}(?<! )", text):  # it travels in a header
        raise ValueError("must be 1 to 512 printable ASCII characters, with no space at an end")
    if text.strip(_QUOTES).lower() in _PRINTED_FOR_NOTHING:
        raise ValueError("it stands for a missing value, which anyone could guess")
    if is_boolean(text.strip(_QUOTES)):
        raise ValueError("it does not take a boolean")
    return text


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def is_boolean(value: object) -> bool:
    return str(value).lower() in ("true", "false", "yes", "no", "on", "off")


def whole_number(value: object) -> object:
    """Hexadecimal and exponents mean one thing only. A leading zero is left to mean nothing."""
    if isinstance(value, str):
        if re.fullmatch(r"0x[0-9a-fA-F]+(_[0-9a-fA-F]+)*|0b[01]+(_[01]+)*", value):
            return int(value, 0)
        if re.fullmatch(r"[0-9]+(\.[0-9]*)?[eE][+-]?[0-9]+", value):
            return float(value)
    return value


def as_browsers_send(origin: str) -> str:
    """An origin is compared as text, so any other spelling would match no request."""
    if origin == "*":
        return origin
    origin = origin.lower().removesuffix("/")
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?", origin):
        raise ValueError("must be * or scheme://host[:port], with no path")
    default_port = {"http": ":80", "https": ":443"}.get(origin.partition(":")[0], "")
    return origin.removesuffix(default_port)
