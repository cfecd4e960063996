"""The string formats that JSON Schema defines."""

from splitserve.text.schemas.node import Json

# llguidance has these.
BUILT_IN = {"duration", "email", "hostname", "ipv4", "ipv6", "uri"}

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_EARLY_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
_DAY = f"(?:{_EARLY_DAY}|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:{_YEAR}-{_DAY}|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:[zZ]|[+-]{_CLOCK})"
_HEX = "[0-9a-fA-F]"
_URI_CHAR = rf"(?:[\w.~!$&'()*+,;=-]|%{_HEX}{{2}})"
_URI_REST = f"(?:{_URI_CHAR}|[:@/?])*"
_URI_START = rf"(?:[a-zA-Z][a-zA-Z0-9+.-]*:)?//{_URI_CHAR}+(?::\d+)?|{_URI_CHAR}*"
_URI_PATH = rf"(?:/(?:{_URI_CHAR}|[:@])+)*/?"
_URI_BASE = f"(?:(?:{_URI_START}){_URI_PATH}|[a-zA-Z]+:(?:{_URI_CHAR}|[:@])+)"
_URI_REFERENCE = rf"{_URI_BASE}(?:\?{_URI_REST})?(?:#{_URI_REST})?"
_POINTER = "(?:/(?:[^~/]|~[01])*)*"
_LABEL = "[a-zA-Z0-9]{1,15}(?:-[a-zA-Z0-9]{1,15}){0,2}"
_CLASS = r"\[\^?(?:a-z|A-Z|0-9|[\w .,:/@]|\\[dws.])+-?\]"
_ATOM = rf"(?:[^\\\[\](){{}}*+?|^$]|\\[dDwWsS.\\/\[\](){{}}*+?|^$-]|{_CLASS})"
_TIMES = r"(?:[*+?]\??|\{\d{1,3},?\})?"
_PIECES = rf"(?:{_ATOM}{_TIMES}|[|^$])*"

# llguidance's own dates take 29 February in any year, and its times a 60th second in any minute.
EXACT_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(?:0|[1-9]\d*)(?:#|{_POINTER})",
}
# The usual values of the standard's other formats, which a validator may check.
NARROWER_FORMATS: dict[str, Json] = {
    "idn-email": {"format": "email"},
    "idn-hostname": {"pattern": rf"^{_LABEL}(?:\.{_LABEL}){{0,4}}$"},
    "iri": {"format": "uri"},
    "iri-reference": {"pattern": f"^{_URI_REFERENCE}$"},
    "uri-reference": {"pattern": f"^{_URI_REFERENCE}$"},
    "uri-template": {"pattern": r"^(?:[\w.~!$&()*+,;=:@/?#-]|\{[+#./;?&]?\w+(?:,\w+)*\})*$"},
    "regex": {"pattern": rf"^{_PIECES}(?:\((?:\?:)?{_PIECES}\){_TIMES}{_PIECES})*$"},
}
