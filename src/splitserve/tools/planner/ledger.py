"""What needs no simulation: a worker's memory, and its costs."""

from collections import defaultdict
from collections.abc import Sequence

from splitserve.config import Role
from splitserve.loadtest.report.display import Table, number
from splitserve.models.cache_plan import KV_SCALE_BYTES
from splitserve.models.spec import ModelSpec
from splitserve.tools.planner.deployment import Setting
from splitserve.tools.planner.hardware import VALUE_BYTES, Hardware
from splitserve.tools.planner.roofline import Footprint, windowed_layers, within_windows
from splitserve.worker.profiles import role_profiles

_LENGTHS = (512, 2048, 8192, 32_768, 131_072)
_STREAM_TOKENS = 1000


def ledger(
    spec: ModelSpec, setting: Setting, max_model_len: int, lengths: Sequence[int]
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
        streaming = within_windows(setting.of(role), spec, [(_STREAM_TOKENS, 1)])
        workers += [
            costs_table(streaming, f"Costs{whose}"),
            Table(f"Memory of a worker{whose}", (), _memory_rows(spec, setting, role)),
        ]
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


def _memory_rows(spec: ModelSpec, setting: Setting, role: Role) -> list[tuple[str, str]]:
    hardware = setting.of(role)
    ranks = hardware.ranks
    tokens = setting.pool_tokens(role)
    size = setting.config.block_size
    whole, own = _footprint(spec, hardware, 1), _footprint(spec, hardware, ranks)
    weights = f"{spec.weights / 1e9:,.2f} billion, {_gib(whole.first_rank_bytes)}"
    if quantisation := spec.quantisation:
        weights += f" in {quantisation.bits} bits, with their scales"
    rows = [("weights", weights)]
    if moe := spec.mixture:
        active = (spec.body_weights + whole.tables * whole.table) / 1e9
        experts = f"{moe.per_token} of {moe.experts} experts"
        rows.append(("  active", f"{active:,.2f} billion, with {experts}"))
    if ranks > 1:
        first = f"{_gib(own.first_rank_bytes)} on the first, with the embedding and the head"
        rows.append(("  on a rank", f"{_gib(own.layer_bytes)}, and {first}"))
    row = f"{spec.head_dim} x {hardware.kv_value_bytes}"
    if hardware.has_8_bit_kv:
        row = f"({spec.head_dim} + {KV_SCALE_BYTES} for a scale)"
    factors = f"2 x {spec.layers} layers x {spec.kv_heads} KV heads x {row}"
    rows.append(("KV of a token", f"{hardware.token_bytes:,} bytes = {factors}"))
    pool = _gib(tokens * own.token_bytes)
    if ranks > 1:
        on_a_rank = f"{own.token_bytes:,} bytes"
        if ranks > spec.kv_heads:
            on_a_rank += f", since {ranks // spec.kv_heads} ranks hold each head"
        rows.append(("  on a rank", on_a_rank))
        pool += " on each rank"
    rows.append(("pool", f"{pool}: {tokens:,} tokens in {tokens // size:,} blocks of {size}"))
    if layers := windowed_layers(spec):
        window = f"{spec.sliding_window:,} tokens in {layers} layers"
        rows.append(("sliding window", f"{window}: it saves attention time, and no memory"))
    return rows


def _length_row(spec: ModelSpec, setting: Setting, role: Role, tokens: int) -> list[str]:
    hardware = setting.of(role)
    size = setting.config.block_size
    blocks = -(-tokens // size)
    cost = within_windows(hardware, spec, [(tokens, 1)]).step.cost()
    profiles = role_profiles(setting.config, hardware.device, hardware.threads)
    chunk_tokens = profiles["prefill"].max_num_batched_tokens
    figures = (
        blocks * size * _footprint(spec, hardware, hardware.ranks).token_bytes / 2**20,
        setting.pool_tokens(role) // size // blocks,
        setting.transfer_ms(setting.generator if role == "prefill" else role, tokens),
        cost.prompt_ms(0, tokens, chunk_tokens),
    )
    return [f"{tokens:,}", *map(number, figures)]


def _footprint(spec: ModelSpec, hardware: Hardware, ranks: int) -> Footprint:
    return Footprint.of(spec, ranks, VALUE_BYTES[hardware.dtype], hardware.has_8_bit_kv)


def _gib(size_bytes: float) -> str:
    return f"{size_bytes / 2**30:,.2f} GiB"
