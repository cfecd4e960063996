"""Reads each quantiser's configuration, and refuses by name what would not be read exactly."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from splitserve.core.errors import StartupError, unsupported
from splitserve.core.model_files import read_optional_json
from splitserve.models.module_patterns import EXPERTS, any_module
from splitserve.models.quantisation import GROUP_STEP, INT8_AT_LOAD, Quantisation
from splitserve.models.weight_checks import has_plain_weights

MODELOPT_FILE = "hf_quant_config.json"
_ALIKE_IN_ALL_LAYERS = ("bits", "group_size", "desc_act", "adapter", "pack_dtype")
_IGNORE_KEYS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert")
_MODELOPT_FP8 = Quantisation(method="modelopt", bits=8)
_NVFP4 = Quantisation(method="modelopt", bits=4, group=16, is_fp4=True, fp8=_MODELOPT_FP8)
_MXFP4 = Quantisation(method="mxfp4", bits=4, group=32, is_fp4=True)
_MODELOPT_FORMS = {
    "fp8": _MODELOPT_FP8,
    "fp8_per_channel_per_token": _MODELOPT_FP8,
    "nvfp4": _NVFP4,
    "w4a16_nvfp4": _NVFP4,
}
_FP4_GROUPS = {"nvfp4-pack-quantized": 16, "mxfp4-pack-quantized": 32}


def read_quantisation(config: Mapping[str, Any], at_load: str, folder: Path) -> Quantisation | None:
    """From `config.json`, `--quantization`, and ModelOpt's own file if `folder` has one."""
    text = _section(config, "text_config")
    stored = (
        _section(config, "quantization_config")
        or _section(config, "compression_config")
        or _section(text, "quantization_config")
    )
    if stored:
        expert_dtype = text.get("expert_dtype") or config.get("expert_dtype")
        found = _read({"expert_dtype": expert_dtype, **stored})
    else:
        found = _read_modelopt_file(folder)
    if found and at_load != "none":
        raise StartupError(
            f"the checkpoint is already quantised ({found.method}); leave out --quantization"
        )
    return INT8_AT_LOAD if at_load == "int8" else found


def _read_modelopt_file(folder: Path) -> Quantisation | None:
    stored = read_optional_json(folder / MODELOPT_FILE)
    if not stored or has_plain_weights(folder):  # the file is often copied along with the others
        return None
    try:
        return _read({**(_section(stored, "quantization") or stored), "quant_method": "modelopt"})
    except StartupError as error:
        raise StartupError(f"{folder / MODELOPT_FILE}: {error}") from None


def _read(stored: Mapping[str, Any]) -> Quantisation | None:
    readers = {
        "awq": _awq,
        "compressed-tensors": _compressed,
        "fp8": _fp8,
        "gptq": _gptq,
        "modelopt": _modelopt,
        "mxfp4": _mxfp4,
    }
    producer = stored.get("producer")  # ModelOpt's early releases name it only here
    unnamed = producer.get("name") if isinstance(producer, dict) else None
    method = _choice(stored, "quant_method", unnamed, *readers)
    found = readers[method](stored)
    ignored = [n for key in _IGNORE_KEYS if isinstance(stored.get(key), list) for n in stored[key]]
    # Beside ModelOpt's layers, the list is of those that it left in the FP8 that they came in.
    if not found or not ignored or (method == "fp8" and stored.get("quant_algo")):
        return found
    return found.except_for((any_module(ignored), None))


def _modelopt(stored: Mapping[str, Any]) -> Quantisation | None:
    stored = _section(stored, "quantization") or stored
    if stored.get("quant_algo") is None and not stored.get("config_groups"):
        return None  # only the KV cache was calibrated
    algorithm = _choice(stored, "quant_algo", None, *_MODELOPT_FORMS, "mixed_precision")
    if algorithm != "mixed_precision":
        return _modelopt_form(stored)
    layers = _section(stored, "quantized_layers")
    names: dict[Quantisation, list[str]] = {}
    for name in layers:
        names.setdefault(_modelopt_form(_section(layers, name)), []).append(name)
    listed = [(any_module(modules), form) for form, modules in names.items()]
    found = _MODELOPT_FP8 if set(names) == {_MODELOPT_FP8} else _NVFP4
    return found.except_for(*listed, ("", None)) if listed else found


def _modelopt_form(stored: Mapping[str, Any]) -> Quantisation:
    form = _MODELOPT_FORMS[_choice(stored, "quant_algo", None, *_MODELOPT_FORMS)]
    if form.is_fp4:
        _choice(stored, "group_size", form.group, form.group)
    return form


def _mxfp4(stored: Mapping[str, Any]) -> Quantisation:
    return _MXFP4.except_for((EXPERTS, _MXFP4), ("", None))


def _fp8(stored: Mapping[str, Any]) -> Quantisation:
    _choice(stored, "fmt", "e4m3", "e4m3", "float8_e4m3fn")
    # GPTQModel's FP8 has this key, and divides by tensors of the name that the others multiply by.
    _choice(stored, "weight_scale_semantics", None, None)
    rows, group = _block(stored, "weight_block_size")
    fp8 = Quantisation(method="fp8", bits=8, group=group, block_rows=rows)
    if _choice(stored, "expert_dtype", "fp8", "fp8", "fp4") == "fp8":
        return fp8
    # DeepSeek's experts are in MXFP4, unless ModelOpt has quantised them again.
    experts = (_modelopt(stored) if stored.get("quant_algo") else None) or _MXFP4
    modules = ((EXPERTS, experts), ("", fp8))
    return dataclasses.replace(experts, method="fp8", fp8=fp8, modules=modules)


def _awq(stored: Mapping[str, Any]) -> Quantisation:
    for key in ("version", "format", "checkpoint_format"):
        _choice(stored, key, "gemm", "gemm")
    if stored.get("backend") == "llm-awq":
        raise unsupported("backend", "llm-awq", "AutoAWQ's gemm layout")
    _refuse_changed_layers(stored)
    bits = _choice(stored, "bits", 4, 4)
    group = _group("group_size", stored.get("group_size", 128))
    return Quantisation(method="awq", bits=bits, group=group)


def _gptq(stored: Mapping[str, Any]) -> Quantisation:
    key = "checkpoint_format" if stored.get("checkpoint_format") else "format"
    layout = _choice(stored, key, "gptq", "gptq", "gptq_v2")
    _choice(stored, "is_marlin_format", False, False)
    _refuse_changed_layers(stored)
    group = _group("group_size", stored.get("group_size", 128))
    bits = _choice(stored, "bits", None, 4, 8)
    if bits == 8 and stored.get("sym") is False:
        raise unsupported("sym", False, "true, or 4 bits")
    return Quantisation(
        method="gptq",
        bits=bits,
        group=group,
        is_reordered=bool(group and stored.get("desc_act") and not stored.get("static_groups")),
        zero_offset=int(layout == "gptq"),
    )


def _refuse_changed_layers(stored: Mapping[str, Any]) -> None:
    """GPTQModel's options, which it has for AWQ as well."""
    _choice(stored, "pack_dtype", "int32", "int32")
    _choice(stored, "rotation", None, None)
    if stored.get("adapter"):  # EoRA: low-rank corrections, in a file of their own
        raise unsupported("adapter", stored["adapter"], "none")
    overrides = _section(stored, "dynamic")
    for layers in overrides:
        for key, value in _section(overrides, layers).items():
            if key in _ALIKE_IN_ALL_LAYERS and value != stored.get(key):
                raise unsupported("dynamic", {layers: {key: value}}, f"one {key} for all layers")


def _compressed(stored: Mapping[str, Any]) -> Quantisation | None:
    if (sparsity := _section(stored, "sparsity_config").get("format", "dense")) != "dense":
        raise unsupported("sparsity_config", sparsity, "dense")
    if transforms := _section(_section(stored, "transform_config"), "config_groups"):
        raise unsupported("transform_config", sorted(transforms), "none")
    groups = _section(stored, "config_groups")
    schemes = {
        _scheme(group, group.get("format") or stored.get("format"))
        for name in groups
        if (group := _section(groups, name)).get("weights")  # others are of activations alone
    }
    if len(schemes) == 2:
        narrow, wide = sorted(schemes, key=lambda scheme: scheme.bits)
        if narrow.is_fp4 and wide.bits == 8:
            return dataclasses.replace(narrow, fp8=wide)
    if len(schemes) > 1:
        raise unsupported("config_groups", sorted(groups), "one width and group size for all")
    return schemes.pop() if schemes else None


def _scheme(group: Mapping[str, Any], layout: object) -> Quantisation:
    layouts = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")
    chosen = _choice({"format": layout}, "format", None, *layouts, *_FP4_GROUPS)
    weights = _section(group, "weights")
    if size := _FP4_GROUPS.get(chosen):
        for key, value in {"type": "float", "num_bits": 4, "group_size": size}.items():
            _choice(weights, key, None, value)
        _choice(weights, "symmetric", True, True)
        return Quantisation(method="compressed-tensors", bits=4, group=size, is_fp4=True)
    is_packed = chosen == "pack-quantized"
    _choice(weights, "type", "int", *(["int"] if is_packed else ["int", "float"]))
    bits = _choice(weights, "num_bits", 8, *([4, 8] if is_packed else [8]))
    has_zeros = weights.get("symmetric") is False
    if bits == 8 and has_zeros:
        raise unsupported("symmetric", False, "true, or 4 bits")
    _choice(weights, "strategy", "tensor", "tensor", "channel", "group", "block")
    rows, inputs = _block(weights, "block_structure")
    inputs = inputs or _group("group_size", weights.get("group_size"))
    return Quantisation(
        method="compressed-tensors",
        bits=bits,
        group=inputs,
        is_reordered=bool(inputs) and weights.get("actorder") in (True, "group", "dynamic"),
        block_rows=rows,
        has_zeros=has_zeros,
    )


def _block(section: Mapping[str, Any], key: str) -> tuple[int, int | None]:
    match section.get(key):
        case None:
            return 1, None
        case [int(rows), int(inputs)] if rows > 0:
            return rows, _group(key, inputs)
        case other:
            raise unsupported(key, other, "two sizes, such as [128, 128]")


def _group(key: str, size: object) -> int | None:
    if size is None or size == -1:
        return None
    if not isinstance(size, int) or size < 1 or size % GROUP_STEP:
        raise unsupported(key, size, f"multiples of {GROUP_STEP}, and -1 for whole rows")
    return size


def _choice(section: Mapping[str, Any], key: str, default: object, *supported: Any) -> Any:
    """The key's value, or `default` if it is unset. Anything but `supported` is refused."""
    value = default if section.get(key) is None else section[key]
    for choice in supported:
        if choice == (value.lower() if isinstance(value, str) else value):
            return choice
    raise unsupported(key, value, ", ".join(str(choice).lower() for choice in supported))


def _section(parent: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    if not isinstance(section := parent.get(key) or {}, dict):
        raise unsupported(key, section, "a JSON object")
    return section
