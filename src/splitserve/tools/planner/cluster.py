"""A cluster in virtual time: the router's own placement, over virtual workers."""

import math
import random
from collections.abc import Callable, Iterable

import simpy

from splitserve.control.scaling import Autoscaler, Move, ScalingLimits
from splitserve.core.block_hash import reusable_blocks
from splitserve.core.holding import Holding
from splitserve.engine.sequence import GenerationParams, Reserved, Sequence
from splitserve.loadtest.record import Record
from splitserve.router.placement.facts import RequestFeatures, RouteCandidate, Worker
from splitserve.router.placement.lateness import Lateness
from splitserve.router.placement.placer import LoadReservation, Placer
from splitserve.router.placement.policy import Policy
from splitserve.router.placement.prefixes import Prefix, PrefixIndex
from splitserve.tools.planner.deployment import Setting, VirtualDeployment
from splitserve.tools.planner.fills import VirtualFills, VirtualSource
from splitserve.tools.planner.requests import SimulatedRequest, SimulatedTurn
from splitserve.tools.planner.worker import Process, VirtualWorker

_REFUSALS = {"slo": "it would miss the SLOs", "overload": "the cluster is overloaded"}


class VirtualCluster:
    """Its clock counts milliseconds. A record has two chunks: the first token, and the rest."""

    def __init__(self, setting: Setting) -> None:
        config, hardware = setting.config, setting.of(setting.generator)
        self.env = simpy.Environment()
        self.deployment = VirtualDeployment(self.env, setting)
        self.placer = Placer(Policy.of(config), random.Random(0), PrefixIndex(remembers=False))
        self.records: list[Record] = []
        self.moves: list[tuple[float, Move]] = []  # each with its time in seconds
        self._setting, self._request_ms = setting, hardware.request_ms
        self._open_answers = 0
        self._fills = VirtualFills(self.env, hardware.lease_ms, config.peer_timeout_s * 1e3)

    def run(
        self,
        requests: Iterable[SimulatedRequest],
        stretch: float = 1.0,
        duration_s: float = math.inf,
    ) -> list[Record]:
        """Send times are multiplied by `stretch`. No later turn is sent after `duration_s`."""
        self.env.process(self._send_all(requests, stretch, duration_s))
        self.env.run()
        assert all(record.ended_s for record in self.records), "a request was left waiting"
        return self.records

    def autoscale(self, limits: ScalingLimits, duration_s: float) -> None:
        """During the run, as the controller would. A new worker is ready at once."""
        self.env.process(self._autoscale(Autoscaler(limits, self.env.now), duration_s))

    def _autoscale(self, autoscaler: Autoscaler, duration_s: float) -> Process:
        for _ in range(int(duration_s)):
            told = self.placer.split_traffic
            yield self.env.timeout(1000)
            autoscaler.observe(self.placer.split_traffic.minus(told), self.env.now)
            if move := autoscaler.decide(self.deployment.split, self.env.now):
                self.moves.append((self.env.now / 1e3, move))
                self.deployment.resize(move.split)

    def _send_all(
        self, requests: Iterable[SimulatedRequest], stretch: float, duration_s: float
    ) -> Process:
        for request in requests:
            yield self.env.timeout(max(request.send_s * stretch * 1e3 - self.env.now, 0))
            self.env.process(self._converse(request, duration_s))

    def _converse(self, request: SimulatedRequest, duration_s: float) -> Process:
        for number, turn in enumerate(request.turns):
            if number:
                yield self.env.timeout(turn.think_s * 1e3)
                if self.env.now >= duration_s * 1e3:
                    return
            now_s = self.env.now / 1e3
            record = Record(request.label, 0, now_s, now_s, prompt_tokens=turn.prompt_tokens)
            self.records.append(record)
            self._open_answers += request.choices
            yield from self._serve(request, turn, record)
            self._open_answers -= request.choices
            record.ended_s = self.env.now / 1e3
            if record.error:
                return

    def _serve(self, request: SimulatedRequest, turn: SimulatedTurn, record: Record) -> Process:
        env, workers = self.env, self.deployment.workers
        reservation = self._place(request, turn)
        if isinstance(reservation, Lateness):
            record.error = f"refused, since {_REFUSALS[reservation.cause]}"
            yield env.timeout(self._request_ms + 1e-6)
            return
        worker, source = workers[reservation.route.decode], self._source(reservation.route)
        yield env.timeout(self._request_ms)
        first = self._sequence(request, turn)
        first.wants_fill = source is not None
        others: list[simpy.Event] = []

        def on_start() -> None:
            record.chunk_s = [env.now / 1e3]
            record.cached_tokens = first.cached_tokens
            for _ in range(request.choices - 1):
                beside = self.placer.beside(
                    reservation, turn.prompt_tokens, turn.output_tokens, env.now
                )
                fork = self._sequence(request, turn)
                fork.parent = first
                others.append(env.process(self._generate(worker, fork, beside)))

        yield from self._generate(worker, first, reservation, source, on_start)
        record.chunk_s.append(env.now / 1e3)
        record.chunk_tokens = [1, turn.output_tokens - 1]
        record.output_tokens = request.choices * turn.output_tokens
        self.placer.count_finished(record.ttft_ms or 0, record.tpot_ms or 0)
        yield from others

    def _place(self, request: SimulatedRequest, turn: SimulatedTurn) -> LoadReservation | Lateness:
        _, prompt_tokens, output_tokens = turn
        features = RequestFeatures(
            shape="",
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            longest_tokens=prompt_tokens + output_tokens,
            least_tokens=output_tokens,
            answers=request.choices,
            open_answers=self._open_answers,
            is_new=True,
        )
        blocks = reusable_blocks(prompt_tokens, self._setting.block_tokens)
        return self._choose(features, request.chain[:blocks])

    def _choose(self, features: RequestFeatures, chain: list[bytes]) -> LoadReservation | Lateness:
        index, prefixes = self.deployment.index, {b"": Prefix(chain, self._holdings(chain), True)}
        return self.placer.choose(index, self.placer.draw(index), features, prefixes, self.env.now)

    def _holdings(self, chain: list[bytes]) -> dict[Worker, Holding]:
        """As from a directory that is never behind."""
        found = {}
        for facts, worker in self.deployment.workers.items():
            if blocks := worker.count_cached(chain):
                found[facts] = Holding(blocks, blocks, 0)
        return found

    def _source(self, route: RouteCandidate) -> VirtualSource | None:
        workers, awaited = self.deployment.workers, route.awaited_blocks
        source = (
            VirtualSource(workers[route.holder], not awaited, awaited) if route.holder else None
        )
        return VirtualSource(workers[route.prefill], source=source) if route.prefill else source

    def _sequence(self, request: SimulatedRequest, turn: SimulatedTurn) -> Sequence:
        params = GenerationParams(max_tokens=turn.output_tokens)
        tokens = [0] * turn.prompt_tokens
        return Sequence(tokens, len(tokens), params, due_ms=self.env.now, hashes=[*request.chain])

    def _generate(
        self,
        worker: VirtualWorker,
        sequence: Sequence,
        reservation: LoadReservation,
        source: VirtualSource | None = None,
        on_start: Callable[[], None] = lambda: None,
    ) -> Process:
        events = simpy.Store(self.env)
        worker.submit(sequence, events.put)
        while True:
            event = yield events.get()
            if isinstance(event, Reserved):
                assert source
                yield from self._fills.run(worker, event, source)
                continue
            if not reservation.started:
                reservation.start(self.env.now)
                on_start()
            if event.finish_reason:
                break
        worker.release(sequence)
        reservation.end(self.env.now)
