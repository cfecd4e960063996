"""Turns vLLM's flags into our settings, and notes each that cannot be honoured."""

import difflib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, get_args

from splitserve.cli.vllm import table
from splitserve.cli.vllm.line import KNOWN, Flag, as_map, from_json
from splitserve.config import Config
from splitserve.config.engine import SpecMethod
from splitserve.config.fields import Trait, is_boolean
from splitserve.config.sources import check_expanded, flag_name, variable_name

_IDLE = (*table.IDLE_SWITCHES, *table.IDLE_OPTIONS, *table.IDLE_LISTS, *table.IDLE_KEYS)
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_GUARDS = Config.names_with(Trait.GUARD)
_METHODS = get_args(SpecMethod)
_NEAR_RATIO = 0.7


@dataclass
class Translation:
    settings: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Flag] = field(default_factory=dict)  # by setting
    more_keys: list[str] = field(default_factory=list)  # beside api_key
    variables: dict[str, str] = field(default_factory=dict)
    idle: list[str] = field(default_factory=list)  # the flags that have no effect
    notes: list[str] = field(default_factory=list)
    problems: list[tuple[str, str]] = field(default_factory=list)  # a flag, and what to do

    def set(self, setting: str, value: object, origin: Flag) -> None:
        self.settings[setting], self.origins[setting] = value, origin


def translate(flags: dict[str, Flag], environ: Mapping[str, str]) -> Translation:
    """Flags win over variables, and variables over the file."""
    result = Translation()
    for flag in flags.values():
        if flag.is_from_file and environ.get(_variable(flag.name)):
            continue
        try:
            _take(flag, result)
        except ValueError as error:
            result.problems.append((flag.written, str(error)))

    def in_effect(setting: str) -> object:
        return result.settings.get(setting) or environ.get(variable_name(setting))

    _settle_speculation(result, in_effect("model"))
    for setting, origin in result.origins.items():  # a key may imply a second setting
        if origin.is_from_file and environ.get(variable_name(setting)):
            result.settings.pop(setting, None)
    for name, setting in (("tokenizer", "model"), ("tokenizer_revision", "revision")):
        if name in flags and flags[name].value not in ("", in_effect(setting)):
            advice = "put the tokenizer's files in a copy of the model, and serve that folder"
            result.problems.append((flags[name].written, advice))
    return result


def _variable(name: str) -> str:
    """The one that sets the same thing as that flag."""
    return table.VARIABLES.get(name) or variable_name(table.RENAMED.get(name, name))


def _take(flag: Flag, result: Translation) -> None:
    """Raises with what to do instead."""
    name, value = flag.name, flag.value
    if flag.problem:
        raise ValueError(flag.problem)
    if name not in KNOWN:
        raise ValueError(_unknown(name))
    if name == "enable_prefix_caching" and value is False:
        raise ValueError("the cache is always on; give a request its own cache_salt to miss it")
    if name in table.ALWAYS_ON and value not in (True, False, ""):
        raise ValueError("it takes true or false")
    if refusal := table.REFUSED.get(name):
        if not _is_harmless(flag, refusal):
            raise ValueError(refusal.advice)
    elif name in _IDLE or (name in table.ALWAYS_ON and value is False):
        result.idle.append(flag.written)
    elif name in table.OPENED and value != "":
        raise ValueError("""it takes a JSON object, such as '{"key": "value"}'""")
    elif name in table.VARIABLES:
        _take_variable(flag, result)
    elif name in table.RENAMED or name in Config.model_fields:
        _take_setting(table.RENAMED.get(name, name), flag, result)


def _take_variable(flag: Flag, result: Translation) -> None:
    if flag.value == "" or (flag.name == "hf_token" and is_boolean(flag.value)):
        return  # a bare --hf-token asks for the saved login, which is used anyway
    if not isinstance(flag.value, str):
        raise ValueError("it needs one value")
    check_expanded(flag.value)
    result.variables[table.VARIABLES[flag.name]] = str(flag.value)


def _take_setting(setting: str, flag: Flag, result: Translation) -> None:
    value = flag.value
    if value is True and Config.model_fields[setting].annotation is not bool:
        raise ValueError("it needs a value")
    if isinstance(value, list) and setting == "served_model_name":
        value, *aliases = value
        result.set("model_aliases", aliases, flag)
    elif isinstance(value, list) and setting == "api_key":
        value, *result.more_keys = value
    elif setting == "quantization" and value in table.STORED_FORMATS:
        result.notes.append(
            f"{flag.written} {value} has no effect: a quantised checkpoint is read as it is, and "
            "a plain one stays plain unless you give --quantization int8"
        )
        return
    elif isinstance(value, str):
        value = _our_value(setting, value)
    result.set(setting, value, flag)


def _our_value(setting: str, text: str) -> object:
    if not text:  # `load_config` refuses a blank guard
        return text if setting in _GUARDS else None
    if text.lower() in table.VALUES.get(setting, ()):
        return table.VALUES[setting][text.lower()]
    if setting in table.SIZES and (size := re.fullmatch(r"(\d+(\.\d+)?)([kKmMgG])", text)):
        number, fraction, unit = size.groups()
        if fraction and unit.isupper():
            raise ValueError(f"{unit} needs a whole number; did you mean {number}{unit.lower()}?")
        return int(Decimal(number) * _MULTIPLES[unit])
    if setting == "otlp_traces_endpoint":
        return re.sub("^grpc://", "http://", text)
    if setting == "spec_method" and text.endswith("_mtp"):
        return "mtp"
    if setting == "quantization" and text not in ("none", "int8"):
        raise ValueError(f"{text} is not supported; use int8, or an FP8, AWQ or GPTQ checkpoint")
    return text


def _settle_speculation(result: Translation, served: object) -> None:
    """vLLM takes a method from a model's name, and lets `mtp` name the model that has the head."""
    settings = result.settings
    method, model = settings.get("spec_method"), str(settings.get("spec_model") or "")
    if not method and model:
        named = (each for each in ("ngram", "eagle3", "medusa", "eagle") if each in model.lower())
        if method := next(named, None):
            result.set("spec_method", method, result.origins["spec_model"])
    if method and method not in _METHODS:
        advice = f"the method {method} is not supported; use {', '.join(_METHODS[1:])}"
        result.problems.append((result.origins["spec_method"].written, advice))
        del settings["spec_method"]
    elif model.strip("[]") == "ngram" or (method == "mtp" and model == served):
        del settings["spec_model"]
    elif "spec_tokens" in settings and not (method or model):
        origin = result.origins["spec_tokens"]
        if origin.name != "spec_tokens":
            result.problems.append((origin.written, "name a method or a model too"))


def _is_harmless(flag: Flag, refusal: table.Refusal) -> bool:
    value = from_json(flag.value)
    if flag.value is False or value in ("", [], {}):
        return True
    if flag.name == "limit_mm_per_prompt":  # it is often set to switch images off
        limits = as_map(flag.value)
        counts = re.findall(r"=(\d+)", str(flag.value)) if limits is None else limits.values()
        return {str(count) for count in counts} == {"0"}
    text = json.dumps(value, default=str) if isinstance(value, list) else str(flag.value)
    return text in refusal.harmless


def _unknown(name: str) -> str:
    """Of a key, the nearest of its own flag's."""
    flag, dot, _ = name.partition(".")
    names = [each for each in KNOWN if (each.startswith(flag + dot) if dot else "." not in each)]
    longer = [each for each in names if each.startswith(name)]
    near = longer or difflib.get_close_matches(name, names, n=1, cutoff=_NEAR_RATIO)
    if not near:
        return "it is not known; remove it"
    meant = near[0].partition(".")[2] or flag_name(near[0])
    return f"it is not known; did you mean {meant}?"
