"""A load as the simulator takes it: lengths, and the identities of blocks in place of tokens."""

import itertools
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from splitserve.core.cache_layout import CacheLayout
from splitserve.core.traffic import Traffic
from splitserve.loadtest.load.outline import Outline, Piece
from splitserve.loadtest.load.workload import Workload
from splitserve.router.placement.facts import RequestFeatures, Worker
from splitserve.router.placement.placer import largest_batch, need_of

_FEW_BLOCKS = 300_000  # a load with no more keeps the real block size
_BLOCKS_PER_PROMPT, _MAX_BLOCK_TOKENS = 24, 256


class SimulatedTurn(NamedTuple):
    think_s: float  # after the turn before it
    prompt_tokens: int
    output_tokens: int


class SimulatedRequest(NamedTuple):
    send_s: float
    label: str
    choices: int
    turns: list[SimulatedTurn]  # each prompt begins with the one before it and its answer
    chain: list[bytes]  # of its blocks, as far as the start of the last answer


def coarse_block_tokens(
    outlines: Sequence[Outline], block_size: int, layout: CacheLayout | None = None
) -> int:
    """Larger blocks are quicker to simulate. A median prompt still gets some dozens of them."""
    prompts = [outline.prompt_tokens for outline in outlines]
    tokens = statistics.median(prompts)
    if layout and not layout.keeps_all:  # each cache group rounds up to whole blocks
        held_tokens = layout.stream_blocks(round(tokens)) * layout.block_size
        tokens = min(tokens, held_tokens / len(layout.groups))
    most = min(tokens / _BLOCKS_PER_PROMPT, _MAX_BLOCK_TOKENS)
    while 2 * block_size <= most and sum(prompts) > _FEW_BLOCKS * block_size:
        block_size *= 2
    return block_size


def requests_of(outlines: Iterable[Outline], block_size: int) -> list[SimulatedRequest]:
    paths: dict[tuple[int, int, str], int] = {}  # numbers each sequence of pieces that is seen
    requests = []
    for number, outline in enumerate(outlines):
        turns = [SimulatedTurn(0, outline.prompt_tokens, outline.output_tokens)]
        for turn in outline.next_turns:
            past = turns[-1].prompt_tokens + turns[-1].output_tokens
            turns.append(SimulatedTurn(turn.think_s, past + turn.prompt_tokens, turn.output_tokens))
        own_tokens = turns[-1].prompt_tokens - outline.prompt_tokens + block_size
        chain: list[bytes] = []
        path = start = 0
        for piece in (*outline.pieces, Piece(f"answer/{number}", own_tokens)):
            path = paths.setdefault((path, start, piece.name), len(paths) + 1)
            start += piece.tokens
            depths = range(len(chain), start // block_size)
            chain += [(path << 40 | depth << 8).to_bytes(9) for depth in depths]  # see `block_key`
        requests.append(
            SimulatedRequest(outline.send_s, outline.label, outline.choices, turns, chain)
        )
    return requests


@dataclass(frozen=True, slots=True)
class Sample:
    """As many requests of a load as a simulation needs."""

    requests: list[SimulatedRequest]
    block_tokens: int

    @classmethod
    def of(
        cls, outlines: list[Outline], block_size: int, layout: CacheLayout | None = None
    ) -> "Sample":
        block_tokens = coarse_block_tokens(outlines, block_size, layout)
        return cls(requests_of(outlines, block_tokens), block_tokens)

    def need(self, worker: Worker, tpot_slo_ms: float) -> Traffic:
        """The worker time that a mean request would need if no block were ever evicted."""
        total = Traffic()
        seen: set[bytes] = set()
        size = self.block_tokens
        for request in self.requests:
            for _, prompt_tokens, output_tokens in request.turns:
                features = RequestFeatures(
                    shape="",
                    prompt_tokens=prompt_tokens,
                    output_tokens=output_tokens,
                    answers=request.choices,
                )
                cached = len(seen.intersection(request.chain[: (prompt_tokens - 1) // size]))
                total = total.plus(need_of(features, cached * size, worker, tpot_slo_ms))
                seen.update(request.chain[: (prompt_tokens + output_tokens) // size])
        return Traffic(*(amount / len(self.requests) for amount in total))

    def lifetime_s(self, worker: Worker, tpot_slo_ms: float) -> float:
        """How long a mean request's answers and the pauses between them last, in full batches."""
        turns = [turn for request in self.requests for turn in request.turns]
        context = statistics.fmean(t.prompt_tokens + t.output_tokens / 2 for t in turns)
        _, step_ms = largest_batch(worker, context, tpot_slo_ms)
        return sum(t.think_s + t.output_tokens * step_ms / 1e3 for t in turns) / len(self.requests)


def first_outlines(workload: Workload, count: int) -> list[Outline]:
    """A trace that is too short is repeated, with prefixes of its own each time."""
    return list(itertools.islice(_laps(workload) if workload.trace else workload.outlines(), count))


def _laps(workload: Workload) -> Iterator[Outline]:
    last_s = 0.0
    for outline in workload.outlines():
        last_s = outline.send_s
        yield outline
    lap_s = (last_s or 1) * (1 + 1 / len(workload.trace))
    for lap in itertools.count(1):
        for outline in workload.outlines():
            pieces = tuple(Piece(f"{lap}/{piece.name}", piece.tokens) for piece in outline.pieces)
            yield replace(outline, send_s=outline.send_s + lap * lap_s, pieces=pieces)
