"""A charged way, on the links to its workers."""

import time

from splitserve.core.block_hash import extend_hashes, salted
from splitserve.router.routing.placement.facts import Worker
from splitserve.router.routing.placement.reservation import LoadReservation
from splitserve.router.workers.connection import WorkerConnection
from splitserve.v1.prefill_pb2 import Source


def clock_ms() -> float:
    return time.monotonic() * 1e3


class Assignment:
    def __init__(self, charge: LoadReservation, links: dict[Worker, WorkerConnection]) -> None:
        self.charge = charge
        self.way = way = charge.way
        self.decode = links[way.decode]
        self.computer = links[way.prefill or way.decode]
        self._holder = links[way.holder] if way.holder else None
        self.sources = {self.computer, self._holder or self.decode} - {self.decode}
        self._note_loads()

    @property
    def started(self) -> bool:
        return self.charge.started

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
        self.charge.start(clock_ms())
        self._note_loads()
        if chain := self.charge.chain:
            for link in {self.computer, self.decode}:
                link.memory.remember(chain)

    def end(self, prompt_ids: list[int], output_ids: list[int], cache_salt: str) -> None:
        decode, chain = self.decode, self.charge.chain
        if self.started and chain is not None:
            root = salted(decode.root, cache_salt)
            extend_hashes(chain, root, (prompt_ids + output_ids)[:-1], decode.worker.block_size)
            decode.memory.remember(chain)
        self.charge.end(clock_ms())
        self._note_loads()

    def _note_loads(self) -> None:
        self.decode.note_load()
        self.computer.note_load()
