"""A chosen route with its load reservation and the connections to its workers."""

import time

from splitserve.core.block_hash import PackedIds, extend_hashes, salted
from splitserve.router.placement.facts import Worker
from splitserve.router.placement.placer import LoadReservation
from splitserve.router.workers.connection import WorkerConnection
from splitserve.v1.prefill_pb2 import Source


def clock_ms() -> float:
    return time.monotonic() * 1e3


class Assignment:
    def __init__(
        self, reservation: LoadReservation, connections: dict[Worker, WorkerConnection]
    ) -> None:
        self.reservation = reservation
        self.route = route = reservation.route
        self.decode = connections[route.decode]
        self.computer = connections[route.prefill or route.decode]
        self._holder = connections[route.holder] if route.holder else None
        self.sources = {self.computer, self._holder or self.decode} - {self.decode}
        self._note_loads()

    @property
    def started(self) -> bool:
        return self.reservation.started

    @property
    def service_ms(self) -> float:
        """What it is expected to take once it has its turn."""
        return self.route.work_ms + self.route.stream.output_tokens * self.route.tpot_ms

    def source(self) -> Source | None:
        """Where the decode worker gets the prompt's blocks, unless it computes them all."""
        source = None
        awaited = self.route.awaited_blocks
        if self._holder:
            source = Source(
                peer=self._holder.peer, lends_only=not awaited, max_blocks=awaited or None
            )
        return Source(peer=self.computer.peer, source=source) if self.route.prefill else source

    def start(self) -> None:
        """The first token has come."""
        self.reservation.start(clock_ms())
        self._note_loads()

    def end(self, token_ids: PackedIds, cache_salt: str) -> None:
        decode, chain = self.decode, self.reservation.chain
        if self.started and chain is not None:
            root = salted(decode.root, cache_salt)
            extend_hashes(chain, root, token_ids[:-1], decode.worker.block_size)
        self.reservation.end(clock_ms())
        self._note_loads()

    def _note_loads(self) -> None:
        self.decode.note_load()
        self.computer.note_load()
