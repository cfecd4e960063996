"""The published layouts of a trace, and what their columns mean."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from splitserve.loadtest.load.trace_cells import (
    Cell,
    Column,
    TraceError,
    decimals,
    elapsed_s,
    mostly_whole_numbers,
    whole_numbers,
)
from splitserve.loadtest.load.trace_request import MAX_TOKENS, MOONCAKE_BLOCK_TOKENS, TraceRequest

logger = logging.getLogger(__name__)
TimeUnit = Literal["s", "ms", "us"]
_PER_S: dict[TimeUnit, float] = {"s": 1, "ms": 1e3, "us": 1e6}
_BLOCK_SIZES = [2**power for power in range(10)]
_UNIX_S = (1e9, 3e9)  # the years 2001 to 2065


@dataclass(frozen=True, slots=True, kw_only=True)
class TraceHints:
    """What the user's flags add to a file."""

    time_unit: TimeUnit | None = None
    block_tokens: int | None = None
    has_pace: bool = False  # a rate, a concurrency or a search stands in for missing times

    def refuse_time_unit(self, reason: str) -> None:
        if self.time_unit:
            raise TraceError(f"--trace-time-unit does not apply, since {reason}")

    def refuse_block_size(self, reason: str) -> None:
        if self.block_tokens:
            raise TraceError(f"--trace-block-size does not apply, since {reason}")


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
    *("Mooncake", "timestamp", "input_length", "output_length", "ms"),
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
        *("Vidur", "arrived_at", "num_prefill_tokens", "num_decode_tokens", "s"),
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
        """None too where every cell is blank."""
        column = self.columns.get(name or "")
        return column if column and any(column.texts) else None


def read_requests(table: TraceTable, hints: TraceHints) -> tuple[list[TraceRequest], str]:
    """The requests, and how they were read, in words."""
    layout, failed = table.layout, 0
    if layout.lists_failures:
        table, failed = _without_failures(table)
    prompts, outputs = (_token_counts(table.columns[n]) for n in (layout.prompt, layout.output))
    block_ids: list[tuple[int, ...]] = [()] * len(prompts)
    block_tokens, reading = None, list[str]()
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
    """From the earliest, and what they were in."""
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
    first, gap = min(times), (max(times) - min(times)) / max(len(times) - 1, 1)
    in_ms, has_fractions = layout.unit == "ms", any(time % 1 for time in times)
    is_resized = block_tokens not in (None, layout.block_tokens)
    doubts = {
        "these look like Unix seconds": in_ms and _UNIX_S[0] < first < _UNIX_S[1],
        "these are too large for that": first > _UNIX_S[1] * (1e3 if in_ms else 1),
        "these have fractions, as seconds do": in_ms
        and has_fractions
        and (is_resized or gap < 100),
        "this file is not as published, for its blocks differ": is_resized and not in_ms,
    }
    said = f"{layout.name}'s times are in {layout.unit}, but %s; give --trace-time-unit"
    if doubt := next((doubt for doubt, found in doubts.items() if found), None):
        if not (in_ms and block_tokens == layout.block_tokens):  # else all is as Mooncake defines
            raise TraceError(said % doubt)
        logger.warning(f"{said} if they are in another", doubt)
    elif in_ms and 0 < gap < 10:
        logger.warning(f"{said} if they are in another", f"so {1e3 / gap:,.0f} come in a second")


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
