"""What needs no simulation: a worker's memory, and its costs."""

from collections import defaultdict
from collections.abc import Sequence

from splitserve.config import Role
from splitserve.core.cache_layout import CacheLayout
from splitserve.loadtest.report.display import Table, number
from splitserve.models.cache_plan import KV_SCALE_BYTES
from splitserve.models.description import Described
from splitserve.models.spec import ModelSpec
from splitserve.tools.planner.cache_costs import cache_table
from splitserve.tools.planner.deployment import Setting
from splitserve.tools.planner.footprint import Footprint, active_weights
from splitserve.tools.planner.hardware import VALUE_BYTES, Hardware
from splitserve.tools.planner.roofline import at_lengths
from splitserve.worker.profiles import role_profiles

_LENGTHS = (512, 2048, 8192, 32_768, 131_072)
_STREAM_TOKENS = 1000


def ledger(
    spec: Described, setting: Setting, max_model_len: int, lengths: Sequence[int]
) -> tuple[list[Table], list[Table]]:
    """Costs and memory, and then sequences by their length, for each size of worker."""
    by_size = defaultdict[int, list[Role]](list)
    for role in setting.roles:
        by_size[setting.of(role).ranks].append(role)
    lengths = sorted({*lengths} or {min(tokens, max_model_len) for tokens in _LENGTHS})
    workers, sequences = [], []
    for roles in by_size.values():
        role = roles[0]
        whose = f" ({', '.join(roles)})" if len(by_size) > 1 else ""
        streaming = at_lengths(setting.of(role), spec, [(_STREAM_TOKENS, 1)])
        workers += [
            costs_table(streaming, f"Costs{whose}"),
            Table(f"Memory of a worker{whose}", (), _memory_rows(spec, setting, role)),
        ]
        if not isinstance(spec, ModelSpec):
            workers.append(cache_table(setting.layout(role), f"Cache groups{whose}"))
        kv = "KV on a rank, MiB" if setting.of(role).ranks > 1 else "KV, MiB"
        header = "tokens", kv, "sequences in a pool", "transfer, ms", "prefill, ms"
        rows = [_length_row(spec, setting, role, tokens) for tokens in lengths]
        sequences.append(Table(f"A sequence, by its length{whose}", header, rows))
    return workers, sequences


def costs_table(hardware: Hardware, title: str = "Costs") -> Table:
    cost = hardware.step.cost()
    source = "ESTIMATED by a roofline" if hardware.is_estimate else "measured"
    steps = (f"{number(cost.predict_ms(n, _STREAM_TOKENS * n))} ms for {n}" for n in (1, 16, 64))
    transfer = f"{number(hardware.transfer_bytes_per_s / 1e9)} GB/s"
    transfer += ", between two such workers" if hardware.ranks > 1 else ""
    ranks = f", {hardware.ranks} ranks" if hardware.ranks > 1 else ""
    weights = f", {hardware.quantization} weights" if hardware.quantization != "none" else ""
    kv = f", {hardware.kv_cache_dtype} KV" if hardware.has_8_bit_kv else ""
    rows = [
        ("worker", f"{hardware.name}{ranks}; costs {source}"),
        ("model", f"{hardware.model}, {hardware.dtype}{weights}{kv}"),
        ("decode step", f"{', '.join(steps)} streams of {_STREAM_TOKENS:,} tokens"),
        ("hand-off", f"{number(hardware.lease_ms)} ms, and the blocks at {transfer}"),
        ("outside steps", f"{number(hardware.request_ms)} ms a request"),
    ]
    if hardware.contention >= 0.005:
        rows.append(("neighbours", f"slow a step by {hardware.contention:.0%} when all are busy"))
    return Table(title, (), rows)


def _memory_rows(spec: Described, setting: Setting, role: Role) -> list[tuple[str, str]]:
    hardware, layout = setting.of(role), setting.layout(role)
    ranks, size, tokens = hardware.ranks, layout.block_size, setting.pool_tokens(role)
    whole, own = (Footprint.of(spec, count, VALUE_BYTES[hardware.dtype]) for count in (1, ranks))
    weights = f"{spec.weights / 1e9:,.2f} billion, {_gib(whole.first_rank_bytes)}"
    if quantisation := spec.quantisation:
        weights += f" in {quantisation.bits} bits, with their scales"
    rows = [("weights", weights)]
    if routed := whole.routed:
        experts = f"{routed.per_token} of {routed.experts} experts"
        rows.append(("  active", f"{active_weights(spec) / 1e9:,.2f} billion, with {experts}"))
    if ranks > 1:
        first = f"{_gib(own.first_rank_bytes)} on the first, with the embedding and the head"
        rows.append(("  on a rank", f"{_gib(own.layer_bytes)}, and {first}"))
    if isinstance(spec, ModelSpec):
        rows += _token_rows(spec, hardware, layout)
    pool = _gib(tokens * layout.block_bytes / size) + (" on each rank" if ranks > 1 else "")
    if layout.keeps_all:
        rows.append(("pool", f"{pool}: {tokens:,} tokens in {tokens // size:,} blocks of {size}"))
    else:
        rows.append(("pool", f"{pool}: {tokens // size:,} blocks of {layout.block_bytes:,} bytes"))
    if isinstance(spec, ModelSpec) and spec.sliding_window:
        window = f"{spec.sliding_window:,} tokens in {spec.layers - len(spec.full_layers)} layers"
        saved = "attention time, and no memory" if layout.keeps_all else "memory, transfer and time"
        rows.append(("sliding window", f"{window}: it saves {saved}"))
    return rows


def _token_rows(spec: ModelSpec, hardware: Hardware, layout: CacheLayout) -> list[tuple[str, str]]:
    row = f"{spec.head_dim} x {hardware.kv_value_bytes}"
    if hardware.has_8_bit_kv:
        row = f"({spec.head_dim} + {KV_SCALE_BYTES} for a scale)"
    factors = f"2 x {spec.layers} layers x {spec.kv_heads} KV heads x {row}"
    rows = [("KV of a token", f"{hardware.token_bytes:,} bytes = {factors}")]
    if hardware.ranks > 1:
        on_a_rank = f"{layout.block_bytes // layout.block_size:,} bytes"
        if hardware.ranks > spec.kv_heads:
            on_a_rank += f", since {hardware.ranks // spec.kv_heads} ranks hold each head"
        rows.append(("  on a rank", on_a_rank))
    return rows


def _length_row(spec: Described, setting: Setting, role: Role, tokens: int) -> list[str]:
    hardware, layout = setting.of(role), setting.layout(role)
    held = layout.stream_blocks(tokens)
    reader = setting.generator if role == "prefill" else role
    moved = setting.layout(reader).moved_blocks(0, layout.blocks_for(tokens))
    cost = at_lengths(hardware, spec, [(tokens, 1)]).step.cost()
    profiles = role_profiles(setting.config, hardware.device, hardware.threads)
    figures = (
        held * layout.block_bytes / 2**20,
        setting.pool_tokens(role) // layout.block_size // held,
        setting.transfer_ms(reader, moved * layout.block_size),
        cost.prompt_ms(0, tokens, profiles["prefill"].max_num_batched_tokens),
    )
    return [f"{tokens:,}", *map(number, figures)]


def _gib(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:,.2f} GiB"
