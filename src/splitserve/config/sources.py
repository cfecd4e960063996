"""Reads settings as they are written, in YAML or in variables, and refuses likely mistakes."""

import difflib
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from splitserve.core.errors import StartupError

FILE_VERSION = 1
ENV_PREFIX = "SPLITSERVE_"
# What Kubernetes puts in every pod's environment for a Service named splitserve or splitserve-*.
_SERVICE_LINK = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d+_(TCP|UDP)|_PORT=(tcp|udp)://")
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
_PLACEHOLDER_ADVICE = "nothing expands a placeholder here, so write the value itself"
QUOTES = "\"'"  # docker's --env-file leaves them on a value
_UNQUOTED_TAG = "!unquoted"


class Unquoted(str):
    """Text with no quotes round it, so that it may stand for a boolean or a number."""

    __slots__ = ()


class _Loader(yaml.SafeLoader):
    """Leaves every scalar but null as text, for the type of its setting to read.

    YAML 1.1 would make 0512 octal, 3.10 a float, 1:30 ninety and `no` false.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, form) for tag, form in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def resolve(self, kind: type[yaml.Node], value: str | None, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]
        return _UNQUOTED_TAG if tag == self.DEFAULT_SCALAR_TAG and implicit[0] else tag

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        written = [str(key.value).replace("-", "_") for key, _ in pairs]
        for name in written:
            if name and written.count(name) > 1:
                raise yaml.YAMLError(f"it sets {name} twice")
        for key, _ in pairs:
            if key.tag.endswith(":null"):  # a name is never missing
                key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


_Loader.add_constructor(_UNQUOTED_TAG, lambda _, node: Unquoted(node.value))


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def variable_name(setting: str) -> str:
    return ENV_PREFIX + setting.upper()


def parse_yaml(text: str | bytes) -> object:
    return yaml.load(text, _Loader)


def from_variables(environ: Mapping[str, str], known: Collection[str]) -> dict[str, str]:
    names = set(map(variable_name, known))
    values = {}
    for name, value in environ.items():
        if name.startswith(ENV_PREFIX) and not _SERVICE_LINK.search(f"{name}={value}"):
            check_known(name, names, "variable")
            values[name.removeprefix(ENV_PREFIX).lower()] = value
    return values


def from_file(file: Path, known: Collection[str]) -> dict[str, object]:
    """The settings in a YAML file. One that is left blank is None."""
    values = read_file(file, known)
    for key in values:
        check_known(key, known, f"key in {file}")
    return values


def read_file(file: Path, known: Collection[str]) -> dict[str, object]:
    """All its keys. Only those that are `known` are ever named in an error."""
    try:
        data = file.read_bytes()
        content = parse_yaml(data)
    except OSError as error:
        raise StartupError(f"cannot read {file}: {describe_error(error)}") from None
    except yaml.YAMLError as error:
        cause = describe_error(error) + _setting_at(error, data, known)
        raise StartupError(f"cannot read {file}: {cause}") from None
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise StartupError(f"{file} must hold lines of the form `key: value`")
    values = {str(key).replace("-", "_"): value for key, value in content.items()}
    version = values.pop("version", FILE_VERSION)
    if str(version).removesuffix(".0") != str(FILE_VERSION):
        raise StartupError(f"{file} has version {version}; this release reads {FILE_VERSION}")
    return values


def _setting_at(error: yaml.YAMLError, data: bytes, known: Collection[str]) -> str:
    """Names the setting at a syntax error, which a placeholder such as `{{ key }}` may cause."""
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return ""
    lines = data.decode("utf-8-sig", errors="replace").splitlines()[: error.problem_mark.line + 1]
    keys = [line.partition(":")[0].replace("-", "_") for line in lines if line[:1].isalpha()]
    setting = f", in {keys[-1]}" if keys and keys[-1] in known else ""
    if lines and _has_placeholder(lines[-1]):
        return f"{setting}; {_PLACEHOLDER_ADVICE}"
    for number, line in enumerate(lines, 1):
        if re.match(r"[ -]*([\w-]+:)?\xa0", line):  # as copied from a web page
            return f"{setting}; line {number} has a no-break space, so type a plain one there"
    return setting


def _has_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.search(text.strip(QUOTES)))


def check_expanded(text: str) -> None:
    if _has_placeholder(text):
        raise ValueError(_PLACEHOLDER_ADVICE)


def describe_error(error: Exception) -> str:
    """YAML's own message quotes the line, which may hold a secret."""
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        problem = re.sub(r"'[^']{4,}'(?<!>')", "here", error.problem or "")
        place = f"line {mark.line + 1}, column {mark.column + 1}"
        return f"{error.context or 'in YAML'}: {problem}, at {place}"
    return " ".join(str(error).split())


def check_known(name: str, known: Collection[str], kind: str) -> None:
    if name not in known:
        by_case = {candidate.lower(): candidate for candidate in known}
        (nearest,) = difflib.get_close_matches(name.lower(), by_case, n=1, cutoff=0)
        raise StartupError(f"unknown {kind}: {name}; did you mean {by_case[nearest]}?")
