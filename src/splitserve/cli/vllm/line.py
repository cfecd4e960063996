"""Splits a command line, or vLLM's YAML file, into flags with their values."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from splitserve.cli.vllm import table
from splitserve.config import Config
from splitserve.config.fields import BOOLEANS, Trait, is_blank
from splitserve.config.sources import Unquoted, flag_name, read_file
from splitserve.core.errors import StartupError

_SETTINGS = Config.model_fields
KNOWN = (
    *(*_SETTINGS, *table.RENAMED, *table.VARIABLES, *table.OPENED, *table.COMBINED, "config"),
    *(*table.ALWAYS_ON, *table.IDLE_SWITCHES, *table.IDLE_OPTIONS, *table.IDLE_LISTS),
    *(*table.IDLE_KEYS, *table.REFUSED),
)
_SWITCHES = (
    *(name for name, field in _SETTINGS.items() if field.annotation is bool),
    *(*table.ALWAYS_ON, *table.IDLE_SWITCHES, "enable_expert_parallel"),
)
_LISTS = ("served_model_name", "api_key", *table.IDLE_LISTS)
_SECRETS = (*Config.names_with(Trait.SECRET), "hf_token")
_FLAG = re.compile(r"(--?[A-Za-z][\w.+-]*)(?:=(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Flag:
    name: str  # as the table has it
    written: str
    value: Any  # True if none followed it, a list if several did, and else text or a map
    is_from_file: bool = False
    problem: str = ""  # if it is not clear what was meant


def read_line(words: Sequence[str]) -> tuple[list[Flag], list[str]]:
    """The flags, and the words that belong to none."""
    strays: list[str] = []
    groups: list[tuple[str, str | None, list[str]]] = []  # a flag, its =value, the words after
    for word in words:
        if match := _FLAG.fullmatch(re.sub(r"^-O(?=\d)", "-O=", word)):
            groups.append((match[1], match[2], []))
        else:
            (groups[-1][2] if groups else strays).append(word)
    flags: list[Flag] = []
    for written, attached, values in groups:
        name, is_negated = _name(written)
        is_unknown = name.partition(".")[0] not in KNOWN
        if flags and flags[-1].name in _SECRETS and flags[-1].value is True and is_unknown:
            advice = f"if it is the value, write {flags[-1].written}=VALUE"
            flags.append(Flag("", f"the word after {flags[-1].written}", "", problem=advice))
            continue
        taken = _taken(name, values, is_negated) if attached is None else 0
        strays += values[taken:]
        own = values[:taken] if attached is None else [attached]
        value = own if len(own) > 1 else own[0] if own else True
        flags.append(_flag(name, written, value, is_negated))
    return flags, strays


def read_config(file: Path) -> list[Flag]:
    """Its keys are flags. A blank stays, since a guard must not be left blank."""
    flags = []
    for key, value in read_file(file, KNOWN).items():
        name, is_negated = _name(key)
        if isinstance(value, list) and name in _LISTS:
            items = ["" if item is None else item for item in value]
            value = items if len(items) > 1 else items[0] if items else None
        written = f"{flag_name(key)[2:]} in {file}"
        if name == "config" and value:
            raise StartupError(f"{file} names another file; put all the keys in one")
        flags.append(_flag(name, written, "" if value is None else value, is_negated, True))
    return flags


def merged(flags: Sequence[Flag]) -> dict[str, Flag]:
    """By name. The last wins, dotted keys join their flag's map, and `OPENED` maps come apart."""
    by_name: dict[str, Flag] = {}
    for flag in flags:
        name, *keys = flag.name.removesuffix("+").split(".")
        if not keys:
            by_name = {key: each for key, each in by_name.items() if key.split(".")[0] != name}
        elif name not in table.OPENED:
            earlier = as_map(by_name[name].value) if name in by_name else None
            value = Unquoted(flag.value) if isinstance(flag.value, str) else flag.value
            whole = _with_key(
                earlier or {}, keys, value.split(",") if _adds(flag) else from_json(value)
            )
            flag = Flag(name, flag.written.partition(".")[0], whole, flag.is_from_file)
        for part in _opened(flag):
            by_name.pop(part.name, None)  # so that it follows any other name for its setting
            by_name[part.name] = part
    return by_name


def as_map(value: object) -> dict[str, Any] | None:
    value = from_json(value)
    return value if isinstance(value, dict) else None


def _name(written: str) -> tuple[str, bool]:
    """Its full name, and whether it has `no-` before it. As in argparse, a unique start will do."""
    name, dot, keys = written.lstrip("-").partition(".")
    name = table.SHORT.get(name, name).replace("-", "_")
    if name.startswith("no_") and name[3:] in (*_SWITCHES, *table.REFUSED):
        return name[3:], True
    longer = {known for known in KNOWN if known.startswith(name) and "." not in known}
    if written.startswith("--") and name not in KNOWN and len(longer) == 1:
        (name,) = longer
    return name + dot + (keys.replace("-", "_") if name in table.OPENED else keys), False


def _taken(name: str, values: list[str], is_negated: bool) -> int:
    """How many of the words after a flag are its own. One that is refused may have any number."""
    if name in _SWITCHES or is_negated:
        return int(bool(values) and values[0].lower() in BOOLEANS)
    if "." not in name and (name in _LISTS or name in table.REFUSED or name not in KNOWN):
        return len(values)
    return 1


def _flag(name: str, written: str, value: Any, is_negated: bool, in_file: bool = False) -> Flag:
    if name in _SWITCHES or name in table.REFUSED:
        value = BOOLEANS.get(str(value).lower(), value)
    if not is_negated:
        return Flag(name, written, value, in_file)
    if value is True:
        return Flag(name, written, False, in_file)
    if is_blank(value) or (value is False and name not in _SETTINGS):  # vLLM skips a false key
        return Flag(name, written, "", in_file)
    advice = f"with no- before it, it can only be true; remove it, or set {flag_name(name)} itself"
    return Flag(name, written, "", in_file, advice)


def _opened(flag: Flag) -> Iterator[Flag]:
    if flag.name not in table.OPENED or (entries := as_map(flag.value)) is None:
        yield flag
        return
    for key, value in entries.items():
        if value is not None:
            name, written = f"{flag.name}.{key}", f"{key} in {flag.written}"
            yield _flag(name, written, str(value), False, flag.is_from_file)


def _adds(flag: Flag) -> bool:
    return flag.name.endswith("+") and isinstance(flag.value, str)


def _with_key(entries: dict[str, Any], keys: list[str], value: object) -> dict[str, Any]:
    key, *deeper = keys
    earlier = entries.get(key)
    if deeper:
        value = _with_key(earlier if isinstance(earlier, dict) else {}, deeper, value)
    elif isinstance(earlier, list) and isinstance(value, list):
        value = earlier + value
    return entries | {key: value}


def from_json(value: object) -> object:
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
