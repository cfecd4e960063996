"""How a model's weights are quantised, as far as its configuration tells."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from splitserve.core.errors import StartupError, unsupported

GROUP_STEP = 16  # the kernels take groups of any multiple of this
_ALIKE_IN_ALL_LAYERS = ("bits", "group_size", "desc_act", "adapter", "pack_dtype")


@dataclass(frozen=True, kw_only=True)
class Quantisation:
    method: str  # a checkpoint's `quant_method`, or "int8" for weights quantised at load
    bits: int
    group: int | None = None  # the inputs that share a scale; None is all of them
    is_reordered: bool = False  # a group's inputs do not lie side by side
    covers_tables: bool = False  # the embedding and the head are quantised too
    block_rows: int = 1  # the outputs that share a group's scale in the checkpoint
    has_zeros: bool = False  # compressed-tensors stores zero points only if it says so
    zero_offset: int = 0  # GPTQ's first format stores each zero point less 1

    @property
    def weight_bytes(self) -> float:
        """In memory, with a weight's share of its group's scale."""
        return self.bits / 8 + (4 / self.group if self.group else 0)


INT8_AT_LOAD = Quantisation(method="int8", bits=8, group=128, covers_tables=True)


def read_quantisation(config: Mapping[str, Any], at_load: str) -> Quantisation | None:
    """From `config.json` and `--quantization`. The tensors tell which layers were left plain."""
    stored = _section(config, "quantization_config") or _section(config, "compression_config")
    readers = {"awq": _awq, "compressed-tensors": _compressed, "fp8": _fp8, "gptq": _gptq}
    producer = stored.get("producer")  # ModelOpt names itself only here
    unnamed = producer.get("name") if isinstance(producer, dict) else None
    found = None
    if stored:
        method = _choice(stored, "quant_method", unnamed, *readers)
        found = readers[method](stored)
    if found and at_load != "none":
        raise StartupError(
            f"the checkpoint is already quantised ({found.method}); leave out --quantization"
        )
    return INT8_AT_LOAD if at_load == "int8" else found


def _fp8(stored: Mapping[str, Any]) -> Quantisation:
    _choice(stored, "fmt", "e4m3", "e4m3")
    _choice(stored, "expert_dtype", "fp8", "fp8")
    # GPTQModel's FP8 has this key, and divides by tensors of the name that the others multiply by.
    _choice(stored, "weight_scale_semantics", None, None)
    rows, group = _block(stored, "weight_block_size")
    return Quantisation(method="fp8", bits=8, group=group, block_rows=rows)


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
    if len(schemes) > 1:
        raise unsupported("config_groups", sorted(groups), "one width and group size for all")
    return schemes.pop() if schemes else None


def _scheme(group: Mapping[str, Any], layout: object) -> Quantisation:
    layouts = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")
    is_packed = _choice({"format": layout}, "format", None, *layouts) == "pack-quantized"
    weights = _section(group, "weights")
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
