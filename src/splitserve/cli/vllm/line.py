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
from splitserve.config.sources import flag_name, read_file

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
_FLAG = re.compile(r"(--?[A-Za-z][\w.+-]*)(?:=(.*))?", re.DOTALL)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Flag:
    name: str  # as the table has it
    written: str
    value: Any  # True if none followed it, a list if several did, and else text or a map
    is_from_file: bool = False


def read_line(words: Sequence[str]) -> tuple[list[Flag], list[str]]:
    """The flags, and the words that belong to none."""
    strays: list[str] = []
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if match := _FLAG.fullmatch(re.sub(r"^-O(?=\d)", "-O=", word)):
            groups.append((match[1], [] if match[2] is None else [match[2]]))
        else:
            (groups[-1][1] if groups else strays).append(word)
    flags = []
    for written, values in groups:
        name, is_negated = _name(written)
        taken = _taken(name, values)
        strays += values[taken:]
        value: Any = values[:taken] if taken > 1 else values[0] if taken and values else True
        flags.append(_flag(name, written, value, is_negated))
    return flags, strays


def read_config(file: Path) -> list[Flag]:
    """Its keys are flags. A blank stays, since a guard must not be left blank."""
    flags = []
    for key, value in read_file(file, KNOWN).items():
        name, is_negated = _name(key)
        if isinstance(value, list) and len(value) < 2 and name in _LISTS:
            value = value[0] if value else None
        written = f"{flag_name(key)[2:]} in {file}"
        flags.append(_flag(name, written, "" if value is None else value, is_negated, True))
    return flags


def merged(flags: Sequence[Flag]) -> dict[str, Flag]:
    """By name. The last wins, dotted keys join their flag's map, and `OPENED` maps come apart."""
    by_name: dict[str, Flag] = {}
    for flag in (part for each in flags for part in _opened(each)):
        name, *keys = flag.name.removesuffix("+").split(".")
        if keys and name not in table.OPENED:
            earlier = as_map(by_name[name].value) if name in by_name else None
            value = flag.value.split(",") if _adds(flag) else _from_json(flag.value)
            whole = _with_key(earlier or {}, keys, value)
            flag = Flag(name, flag.written.partition(".")[0], whole, flag.is_from_file)
        by_name[flag.name] = flag
    return by_name


def as_map(value: object) -> dict[str, Any] | None:
    value = _from_json(value)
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


def _taken(name: str, values: list[str]) -> int:
    """How many of the words after a flag are its own. One that is refused may have any number."""
    if name in _SWITCHES:
        return int(bool(values) and values[0].lower() in _BOOLEANS)
    if "." not in name and (name in _LISTS or name in table.REFUSED or name not in KNOWN):
        return len(values)
    return 1


def _flag(name: str, written: str, value: Any, is_negated: bool, in_file: bool = False) -> Flag:
    if name in _SWITCHES or name in table.REFUSED:
        value = _BOOLEANS.get(str(value).lower(), value)
    return Flag(name, written, value is not True if is_negated else value, in_file)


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


def _from_json(value: object) -> object:
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
