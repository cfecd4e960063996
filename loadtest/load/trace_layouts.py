"""The published layouts of a trace, and what their columns mean."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from splitserve.loadtest.load.trace import (
    MAX_TOKENS,
    MOONCAKE_BLOCK_TOKENS,
    TimeUnit,
    TraceError,
    TraceHints,
    TraceRequest,
)
from splitserve.loadtest.load.trace_cells import (
    Cell,
    Column,
    decimals,
    elapsed_s,
    mostly_whole_numbers,
    whole_numbers,
)

logger = logging.getLogger(__name__)
_PER_S: dict[TimeUnit, float] = {"s": 1, "ms": 1e3, "us": 1e6}
_BLOCK_SIZES = [2**power for power in range(10)]
_UNIX_S = (1e9, 3e9)  # the years 2001 to 2065


@dataclass(frozen=True, slots=True)
class Layout:
    name: str
    time: str
    prompt: str
    output: str
    unit: TimeUnit | None = None  # of times that are not dates
    has_fractions: bool = False  # in its times, so 1.234 is no thousand
    lists_failures: bool = False  # as requests with no output
    block_ids: str | None = None
    block_tokens: int = MOONCAKE_BLOCK_TOKENS
    chat_ids: tuple[str, ...] = ()  # a request's own, and that of the turn before it
    unread: tuple[tuple[str, str], ...] = ()  # a column that cannot be replayed, and the cost

    @property
    def columns(self) -> list[str]:
        names = (self.time, self.prompt, self.output, self.block_ids, *self.chat_ids)
        return [*filter(None, names), *dict(self.unread)]


_MOONCAKE = Layout(
    name="Mooncake",
    time="timestamp",
    prompt="input_length",
    output="output_length",
    unit="ms",
    block_ids="hash_ids",
    unread=(("delay", "each turn of a session is sent as a request of its own"),),
)
_ALIBABA = replace(
    _MOONCAKE,
    name="Alibaba",
    unit="s",
    has_fractions=True,
    block_tokens=16,
    chat_ids=("chat_id", "parent_chat_id"),
)
LAYOUTS = (  # the first that a file has the columns of is its layout
    Layout("Azure", "TIMESTAMP", "ContextTokens", "GeneratedTokens"),
    Layout("BurstGPT", "Timestamp", "Request tokens", "Response tokens", "s", lists_failures=True),
    Layout(
        name="Vidur",
        time="arrived_at",
        prompt="num_prefill_tokens",
        output="num_decode_tokens",
        unit="s",
        has_fractions=True,
        unread=(("block_hash_ids", "no two requests share a prefix"),),
    ),
    _ALIBABA,
    _MOONCAKE,
)


@dataclass(frozen=True, slots=True)
class TraceTable:
    layout: Layout
    columns: dict[str, Column]

    def get(self, name: str | None) -> Column | None:
        """The column, or None if it is missing or all its cells are blank."""
        column = self.columns.get(name or "")
        return column if column and any(column.texts) else None


def read_requests(table: TraceTable, hints: TraceHints) -> tuple[list[TraceRequest], str]:
    """The requests, and how they were read, in words."""
    layout = table.layout
    failed = 0
    if layout.lists_failures:
        table, failed = _without_failures(table)
    prompts, outputs = (_token_counts(table.columns[n]) for n in (layout.prompt, layout.output))
    block_ids: list[tuple[int, ...]] = [()] * len(prompts)
    block_tokens = None
    reading: list[str] = []
    if hashes := table.get(layout.block_ids):
        block_ids = list(map(_block_ids, hashes))
    if hashes and any(block_ids):
        block_tokens = _block_tokens(hashes, block_ids, prompts, layout, hints.block_tokens)
        reading.append(f"an id for each {block_tokens:,} tokens")
    else:
        hints.refuse_block_size("it has no block ids")
    times_s: Sequence[float | None] = [None] * len(prompts)
    if times := table.get(layout.time):
        times_s, unit = _times_s(times, layout, block_tokens, hints)
        reading.insert(0, f"{unit}, over {max(times_s):,.3f} s")
    elif hints.has_pace:
        hints.refuse_time_unit("it has no times")
        reading.insert(0, f"no {layout.time}, so no times")
    else:
        raise TraceError(f"it has no {layout.time}, so no arrival times; give --rate")
    if failed:
        reading.append(f"without {failed:,} that failed and have no output")
    for name, cost in layout.unread:
        if table.get(name):
            logger.warning("the trace's %s is not read, so %s", name, cost)
    size = block_tokens or MOONCAKE_BLOCK_TOKENS
    rows = zip(times_s, prompts, outputs, block_ids, strict=True)
    requests = [
        TraceRequest(*row, size, conversation=conversation)
        for row, conversation in zip(rows, _conversations(table), strict=True)
    ]
    requests.sort(key=lambda request: request.time_s or 0)
    return requests, "; ".join([f"{layout.name}'s: {len(requests):,} requests", *reading])


def _without_failures(table: TraceTable) -> tuple[TraceTable, int]:
    outputs = table.columns[table.layout.output].texts
    kept = [row for row, text in enumerate(outputs) if text.strip("0.,")]
    if not kept:
        raise TraceError("it holds only failed requests, with no output tokens")
    columns = {name: column.only(kept) for name, column in table.columns.items()}
    return TraceTable(table.layout, columns), len(outputs) - len(kept)


def _token_counts(column: Column) -> list[int]:
    counts = whole_numbers(column)
    if max(counts) > MAX_TOKENS:
        raise column[counts.index(max(counts))].error(f"over the limit of {MAX_TOKENS:,} tokens")
    return counts


def _block_ids(cell: Cell) -> tuple[int, ...]:
    words = re.findall(r"[^\s,;'\[\]]+", re.sub(r"\.0+\b", "", cell.text))
    if not re.fullmatch(r"(-?[0-9]{1,80}( |$))*", " ".join(words)):
        raise cell.error("not a list of whole numbers")
    return tuple(map(int, words))


def _block_tokens(
    column: Column,
    block_ids: Sequence[tuple[int, ...]],
    prompts: Sequence[int],
    layout: Layout,
    given: int | None,
) -> int:
    """Each request's number of ids bounds the size. Some writers give a last part no id."""
    rows = [(row, len(ids), prompts[row]) for row, ids in enumerate(block_ids) if ids]

    def misfits(size: int, spare: int) -> list[int]:
        return [row for row, ids, tokens in rows if ids != (tokens + spare) // size]

    usual = given or layout.block_tokens
    if not misfits(usual, usual - 1):
        return usual
    sizes = [given] if given else _BLOCK_SIZES
    fitting = [size for size in sizes if not (misfits(size, size - 1) and misfits(size, 0))]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        raise TraceError(
            f"its {column.name} fit blocks of {' or '.join(map(str, fitting))} tokens; "
            "give --trace-block-size"
        )
    size = min([usual, *sizes], key=lambda size: len(misfits(size, size - 1)))
    row = misfits(size, size - 1)[0]
    raise column[row].error(
        f"{len(block_ids[row]):,} ids, but {prompts[row]:,} tokens fill "
        f"{-(-prompts[row] // size):,} blocks of {size}; for another size, give --trace-block-size"
    )


def _times_s(
    column: Column, layout: Layout, block_tokens: int | None, hints: TraceHints
) -> tuple[list[float], str]:
    """Seconds since the earliest request, and the unit of the file's times, in words."""
    if "" in column.texts:
        raise TraceError(f"{column[column.texts.index('')].place} has no {column.name}")
    given = hints.time_unit
    unit = given or layout.unit
    if not unit or ":" in column.texts[0]:
        hints.refuse_time_unit("its times are dates")
        return elapsed_s(column), "dates"
    has_fractions = given == "s" or (layout.has_fractions and not given)
    times = decimals(column) if has_fractions else mostly_whole_numbers(column)
    if not given:
        _check_unit(times, layout, block_tokens)
    first = min(times)
    return [(time - first) / _PER_S[unit] for time in times], f"times in {unit}"


def _check_unit(times: Sequence[float], layout: Layout, block_tokens: int | None) -> None:
    """Many tools write Mooncake's columns, and not all in its unit."""
    first = min(times)
    mean_gap = (max(times) - first) / max(len(times) - 1, 1)
    in_ms = layout.unit == "ms"
    is_resized = block_tokens not in (None, layout.block_tokens)
    is_fatal = not (in_ms and block_tokens == layout.block_tokens)  # else it is as Mooncake's
    if in_ms and _UNIX_S[0] < first < _UNIX_S[1]:
        doubt = "these look like Unix seconds"
    elif first > _UNIX_S[1] * (1e3 if in_ms else 1):
        doubt = "these are too large for that"
    elif in_ms and (is_resized or mean_gap < 100) and any(time % 1 for time in times):
        doubt = "these have fractions, as seconds do"
    elif is_resized and not in_ms:
        doubt = "this file is not as published, for its blocks differ"
    elif in_ms and 0 < mean_gap < 10:
        doubt = f"so {1e3 / mean_gap:,.0f} come in a second"
        is_fatal = False
    else:
        return
    message = f"{layout.name}'s times are in {layout.unit}, but {doubt}; give --trace-time-unit"
    if is_fatal:
        raise TraceError(message)
    logger.warning("%s if they are in another", message)


def _conversations(table: TraceTable) -> list[int | None]:
    """The row of each request's first turn. A parent comes before its child."""
    if not table.layout.chat_ids:
        return [None] * len(table.columns[table.layout.prompt])
    own, parents = (table.columns[name].texts for name in table.layout.chat_ids)
    first_rows: dict[str, int] = {}
    return [
        first_rows.setdefault(chat, first_rows.get(parent, row))
        for row, (chat, parent) in enumerate(zip(own, parents, strict=True))
    ]
