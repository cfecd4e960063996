"""What a chosen way adds to its workers' accounts, from then until the job ends."""

from splitserve.core.tenancy import Tenancy
from splitserve.router.routing.placement.facts import RouteCandidate
from splitserve.router.routing.placement.load import WorkerLoad
from splitserve.router.routing.placement.promises import Promises


class LoadReservation:
    def __init__(
        self,
        way: RouteCandidate,
        reason: str,
        promises: Promises,
        tenancy: Tenancy,
        now_ms: float,
        chain: list[bytes] | None = None,
        known: tuple[bytes, int] = (b"", 0),
        answers: int = 1,
    ) -> None:
        """`known` is the `chain`'s entry in `Demand.known`. A chain of None is not followed."""
        self.way, self.reason, self.tenancy, self.chain = way, reason, tenancy, chain
        self._computer = way.prefill or way.decode
        self._promises = promises
        self._last_known, self._known_blocks = known
        self._promise = promises.make(self._computer, chain[self._known_blocks :] if chain else [])
        self._made_ms = now_ms
        # The other answers are booked at its first token, and charged here until then.
        self._until_start = WorkerLoad(*((answers - 1) * figure for figure in way.stream[:3]))
        if way.work_ms and not way.is_short_prompt:
            self._until_start = self._until_start._replace(
                late_streams=answers, late_context_tokens=answers * way.stream.context_tokens
            )
        way.decode.account.add_stream(way.stream.plus(self._until_start), tenancy)
        way.decode.account.share_prefix(self._last_known, 1)
        if way.work_ms:
            self._computer.account.add_prompt(
                self, way.work_ms, now_ms, way.is_short_prompt, tenancy
            )

    @property
    def started(self) -> bool:
        return self._promise.kept

    def start(self, now_ms: float) -> None:
        """The first token has come."""
        way = self.way
        if (
            way.is_short_prompt and way.work_ms
        ):  # a long prompt's own error would drown the overhead
            late_ms = now_ms - self._made_ms - way.ttft_ms
            way.decode.account.learn_overhead(bool(way.prefill), late_ms)
        self._end_waiting(now_ms)
        self._promises.keep(self._promise, now_ms)

    def end(self, now_ms: float) -> None:
        """By now `chain` may have been extended with the answer's blocks."""
        self._end_waiting(now_ms)
        self.way.decode.account.end_stream(self.way.stream, self.tenancy)
        self.way.decode.account.share_prefix(self._last_known, -1)
        if not self.started:
            self._promises.withdraw(self._promise)
        elif self.chain is not None:  # a conversation's next turn may come at once
            promise = self._promises.make(self.way.decode, self.chain[self._known_blocks :])
            self._promises.keep(promise, now_ms)

    def _end_waiting(self, now_ms: float) -> None:
        self._computer.account.end_prompt(self, now_ms)
        self.way.decode.account.end_stream(self._until_start, self.tenancy)
        self._until_start = WorkerLoad()
