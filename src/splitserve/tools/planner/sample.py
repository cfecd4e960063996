"""As many requests of a load as a simulation needs, and what they ask of each side."""

import itertools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace

from splitserve.core.traffic import Traffic
from splitserve.loadtest.load.outline import Outline, Piece
from splitserve.loadtest.load.workload import Workload
from splitserve.router.routing.placement.facts import RequestFeatures, Worker
from splitserve.router.routing.placement.need import largest_batch, need_of
from splitserve.tools.planner.requests import SimulatedRequest, coarse_block_tokens, requests_of


@dataclass(frozen=True, slots=True)
class Sample:
    requests: list[SimulatedRequest]
    block_tokens: int

    @classmethod
    def of(cls, outlines: list[Outline], block_size: int) -> "Sample":
        block_tokens = coarse_block_tokens(outlines, block_size)
        return cls(requests_of(outlines, block_tokens), block_tokens)

    def need(self, worker: Worker, tpot_slo_ms: float) -> Traffic:
        """Of a mean request, if no block were ever evicted."""
        total, seen, size = Traffic(), set[bytes](), self.block_tokens
        for request in self.requests:
            for _, prompt_tokens, output_tokens in request.turns:
                demand = RequestFeatures(
                    shape="",
                    prompt_tokens=prompt_tokens,
                    output_tokens=output_tokens,
                    answers=request.choices,
                )
                cached = len(seen.intersection(request.chain[: (prompt_tokens - 1) // size]))
                total = total.plus(need_of(demand, cached * size, worker, tpot_slo_ms))
                seen.update(request.chain[: (prompt_tokens + output_tokens) // size])
        return Traffic(*(amount / len(self.requests) for amount in total))

    def lifetime_s(self, worker: Worker, tpot_slo_ms: float) -> float:
        """Of a mean request's answers and the pauses between them, in full batches."""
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
