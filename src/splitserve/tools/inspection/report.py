"""What `splitserve inspect` prints, as JSON or as tables."""

from typing import Any

from splitserve.core.cache_layout import CacheLayout
from splitserve.loadtest.report.display import Table
from splitserve.models.spec import ModelSpec
from splitserve.text.formats.layout import CallFormat, ReasoningFormat
from splitserve.tools.inspection.facts import ModelFacts
from splitserve.tools.planner.cache_costs import cache_costs, cache_table
from splitserve.tools.planner.footprint import Footprint, active_weights
from splitserve.tools.planner.hardware import VALUE_BYTES

_PATHS = {
    "tuned": "tuned: splitserve's own decoder and kernels",
    "general": "general: transformers' code, with splitserve's cache",
}


def as_json(facts: ModelFacts) -> dict[str, Any]:
    spec, ranks, value_bytes = facts.spec, facts.layout.ranks, VALUE_BYTES[facts.dtype]
    costs = cache_costs(facts.layout)
    whole, own = (Footprint.of(spec, count, value_bytes) for count in (1, ranks))
    quantisation = spec.quantisation
    return {
        "model": facts.name,
        "served": True,
        "path": "tuned" if isinstance(spec, ModelSpec) else "general",
        "model_type": facts.model_type,
        "layers": spec.layers,
        "dtype": facts.dtype,
        "quantization": quantisation.method if quantisation else "none",
        "weights": spec.weights,
        "active_weights": round(active_weights(spec)),
        "weight_bytes": round(whole.first_rank_bytes),
        "first_rank_weight_bytes": round(own.first_rank_bytes),
        "max_model_len": facts.context_tokens,
        "tensor_parallel_sizes": spec.rank_counts,
        "block_size": facts.layout.block_size,
        "block_bytes": facts.layout.block_bytes,
        "snapshot_interval_tokens": _snapshot_interval_tokens(facts.layout),
        "token_bytes": sum(cost.token_bytes for cost in costs if not cost.sequence_bytes),
        "sequence_bytes": sum(cost.sequence_bytes or 0 for cost in costs),
        "cache_groups": [cost._asdict() for cost in costs],
        "has_tokenizer": facts.has_tokenizer,
        "has_chat_template": bool(facts.template),
        "tool_format": _name(facts.template.calls if facts.template else None),
        "reasoning_format": _name(facts.template.thoughts if facts.template else None),
    }


def as_tables(facts: ModelFacts) -> tuple[list[Table], list[str]]:
    """The tables, and the notes below them."""
    found, ranks = as_json(facts), facts.layout.ranks
    weights = _count(found["weights"])
    if found["active_weights"] < found["weights"]:
        weights += f" ({_count(found['active_weights'])} active)"
    weights += f", about {_size(found['weight_bytes'])}"
    if ranks > 1:
        weights += f"; {_size(found['first_rank_weight_bytes'])} on the first of {ranks} ranks"
    cache = f"{found['token_bytes']:,} bytes a token"
    if found["sequence_bytes"]:
        fixed = f"up to {_size(found['sequence_bytes'])} a sequence"
        cache = f"{cache}, and {fixed}" if found["token_bytes"] else fixed
    block = f"{found['block_size']} tokens, {_size(found['block_bytes'])}"
    interval = found["snapshot_interval_tokens"]
    rows = [
        ("path", _PATHS[found["path"]]),
        ("model type", f"{facts.model_type}, {found['layers']} layers, in {facts.dtype}"),
        ("weights", weights),
        ("quantisation", _quantisation(facts)),
        ("context", f"{facts.context_tokens:,} tokens"),
        ("tensor-parallel sizes", ", ".join(map(str, facts.spec.rank_counts))),
        ("cache", cache),
        ("block", f"{block} on each rank" if ranks > 1 else block),
        *([("snapshots", f"every {interval:,} tokens")] if interval else []),
        ("tool calls", _tool_calls(facts)),
        ("reasoning", _reasoning(facts)),
    ]
    tables = [Table(f"{facts.name} would be served", (), rows), cache_table(facts.layout)]
    return tables, _notes(facts)


def _snapshot_interval_tokens(layout: CacheLayout) -> int | None:
    return None if layout.keeps_all else layout.snapshot_interval * layout.block_size


def _name(described: CallFormat | ReasoningFormat | None) -> str | None:
    return described.names[0] if described else None


def _tool_calls(facts: ModelFacts) -> str:
    if not facts.template:
        return "none: there is no chat template, so only plain prompts are served"
    if not (name := _name(facts.template.calls)):
        return "refused: the chat template has no known format; --tool-call-parser names one"
    if not facts.template.lists_tools:
        return f"{name}, spelled out in the prompt: the chat template lists no tools"
    if facts.names_parser:
        return f"{name}, as --tool-call-parser says"
    return f"{name}, as the chat template writes them"


def _reasoning(facts: ModelFacts) -> str:
    if not (facts.template and (thoughts := facts.template.thoughts)):
        return "none"
    return f"{_name(thoughts)}, between {thoughts.opener} and {thoughts.closer}"


def _quantisation(facts: ModelFacts) -> str:
    if not (quantisation := facts.spec.quantisation):
        return "none"
    form = "FP4" if quantisation.is_fp4 else f"{quantisation.bits} bits"
    group = f" in groups of {quantisation.group}" if quantisation.group else ""
    return f"{quantisation.method}, {form}{group}"


def _notes(facts: ModelFacts) -> list[str]:
    spec, notes = facts.spec, []
    if isinstance(spec, ModelSpec) and spec.sliding_window and spec.full_layers:
        notes.append(
            f"Some layers have a window of {spec.sliding_window:,} tokens. The tuned path keeps "
            "all their tokens; --model-impl transformers frees those outside it."
        )
    if facts.dtype == spec.dtype == "float32":
        notes.append("By default a GPU serves it in bfloat16; --dtype bfloat16 gives those sizes.")
    if not facts.has_tokenizer:
        notes.append("The folder has no tokenizer.json, which serving needs.")
    check = "" if isinstance(spec, ModelSpec) else ", and compares its answers with transformers'"
    return [*notes, f"No weights were read. A worker checks them at start{check}."]


def _count(weights: int) -> str:
    return f"{weights / 1e9:,.2f} billion" if weights >= 1e9 else f"{weights / 1e6:,.1f} million"


def _size(size_bytes: int) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20)):
        if size_bytes >= 2**power:
            return f"{size_bytes / 2**power:,.2f} {unit}"
    return f"{size_bytes / 2**10:,.2f} KiB"
