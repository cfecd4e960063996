"""A chosen way, and its charges to workers from then until the job ends."""

import time

from splitserve.block_hash import extend_hashes, salted
from splitserve.router.link import Link
from splitserve.router.placement.facts import Way, Worker
from splitserve.router.placement.load import Load
from splitserve.router.placement.promises import Promises
from splitserve.tenancy import Tenancy
from splitserve.v1.prefill_pb2 import Source


def clock_ms() -> float:
    return time.monotonic() * 1e3


class Booking:
    def __init__(
        self,
        way: Way,
        reason: str,
        links: dict[Worker, Link],
        promises: Promises,
        tenancy: Tenancy,
        chain: list[bytes] | None = None,
        known_blocks: int = 0,
        answers: int = 1,
    ) -> None:
        """Of the `chain`, all but `known_blocks` are new to the cluster. None is not followed."""
        self.way = way
        self.reason = reason
        self.decode = links[way.decode]
        self.computer = links[way.prefill or way.decode]
        self._holder = links[way.holder] if way.holder else None
        self.sources = {self.computer, self._holder or self.decode} - {self.decode}
        self.started = False
        self._tenancy = tenancy
        self._promises, self._chain, self._known_blocks = promises, chain, known_blocks
        self._promise = promises.make(self.computer.worker, chain[known_blocks:] if chain else [])
        self._booked_ms = clock_ms()
        # The other answers are booked at its first token, and charged here until then.
        self._until_start = Load(*((answers - 1) * figure for figure in way.stream[:3]))
        if way.work_ms and not way.is_brief:
            self._until_start = self._until_start._replace(
                late_streams=answers, late_context_tokens=answers * way.stream.context_tokens
            )
        way.decode.account.add_stream(way.stream.plus(self._until_start), tenancy)
        if way.work_ms:
            self.computer.worker.account.add_prompt(
                self, way.work_ms, self._booked_ms, way.is_brief, tenancy
            )
        self._note_loads()

    @property
    def service_ms(self) -> float:
        """What it is expected to take once it has its turn."""
        return self.way.work_ms + self.way.stream.output_tokens * self.way.tpot_ms

    def source(self) -> Source | None:
        source, awaited = None, self.way.awaited_blocks
        if self._holder:
            source = Source(
                peer=self._holder.peer, lends_only=not awaited, max_blocks=awaited or None
            )
        return Source(peer=self.computer.peer, source=source) if self.way.prefill else source

    def start(self) -> None:
        """The first token has come."""
        now_ms, way, self.started = clock_ms(), self.way, True
        if way.is_brief and way.work_ms:  # a long prompt's own error would drown the overhead
            late_ms = now_ms - self._booked_ms - way.ttft_ms
            way.decode.account.learn_overhead(bool(way.prefill), late_ms)
        self.computer.worker.account.end_prompt(self, now_ms)
        self._end_waiting()
        self._note_loads()
        self._promises.keep(self._promise, now_ms)
        for link in {self.computer, self.decode} if self._chain else ():
            link.memory.remember(self._chain or [])

    def end(self, prompt_ids: list[int], output_ids: list[int]) -> None:
        now_ms, decode, chain = clock_ms(), self.decode, self._chain
        self.computer.worker.account.end_prompt(self, now_ms)
        self.way.decode.account.end_stream(self.way.stream, self._tenancy)
        self._end_waiting()
        self._note_loads()
        if not self._promise.kept:
            self._promises.withdraw(self._promise)
        elif chain is not None:  # a conversation's next turn may come at once
            computed = (prompt_ids + output_ids)[:-1]
            extend_hashes(
                chain, salted(decode.root, self._tenancy.salt), computed, decode.worker.block_size
            )
            self._promises.keep(
                self._promises.make(decode.worker, chain[self._known_blocks :]), now_ms
            )
            decode.memory.remember(chain)

    def _end_waiting(self) -> None:
        self.way.decode.account.end_stream(self._until_start, self._tenancy)
        self._until_start = Load()

    def _note_loads(self) -> None:
        self.decode.note_load()
        self.computer.note_load()
