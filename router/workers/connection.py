"""The router's connection to one boot of one worker."""

import asyncio
import dataclasses
import itertools
import time
import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal, Protocol, cast

import grpc

from splitserve.core.block_hash import chain_root
from splitserve.core.cache_layout import CacheGroup, CacheLayout, Kind
from splitserve.core.costs import StepCost
from splitserve.core.errors import InvalidRequestError, ResumedElsewhereError, WorkerError
from splitserve.core.holding import TIERS
from splitserve.core.stall_watchdog import FATAL_TIMEOUTS, watch_for_stall
from splitserve.core.tasks import first_to_end
from splitserve.router.placement.facts import Worker
from splitserve.router.workers.load_exchange import LoadExchange
from splitserve.router.workers.pacer import Pacer
from splitserve.v1 import decode_pb2 as pb
from splitserve.v1.prefill_pb2 import Peer
from splitserve.v1.score_pb2 import Score

# Workers that differ only in these give the same answers, but for rounding. Any other key of the
# fingerprint, even one that this router does not know, makes another revision.
_HARMLESS = ("protocol", "dtype", "layout", "block_size")
# How a call ends when its connection does. gRPC gives INTERNAL if a write is the first to notice.
_CUTS = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)
REFUSED_S = 10.0  # a cut can look like a closed port, so only so long a refusal shows a death


class Fate:
    """What became of one boot of a worker. A lost connection alone does not show a death.

    Even "dead" is taken back if that boot answers again.
    """

    def __init__(self, worker_id: str, boot_id: str) -> None:
        self.worker_id = worker_id
        self.state: Literal["alive", "missing", "dead"] = "alive"
        self.lost_s = 0.0  # or when it last said that it was stalled
        self._boot_id = boot_id
        self._refused_since_s: float | None = None

    def note_loss(self) -> None:
        self.state, self.lost_s = "missing", time.monotonic()

    def note_answer(self, boot_id: str, is_stalled: bool) -> None:
        """Its address has answered. A stalled worker stays missing, as it may yet end itself."""
        self._refused_since_s = None
        if self.state == "alive":
            return
        self.lost_s = time.monotonic()
        if boot_id != self._boot_id:
            self.state = "dead"
        else:
            self.state = "missing" if is_stalled else "alive"

    def note_refusal(self) -> None:
        now_s = time.monotonic()
        self._refused_since_s = self._refused_since_s or now_s
        if now_s - self._refused_since_s >= REFUSED_S:
            self.note_gone()

    def note_silence(self) -> None:
        self._refused_since_s = None

    def note_gone(self) -> None:
        if self.state == "missing":
            self.state = "dead"


class Receiver(Protocol):
    changed: asyncio.Event  # set some time after `on_tokens`

    def on_start(self, start: pb.JobStart) -> None: ...

    def on_score(self, score: Score) -> None: ...

    def on_tokens(self, token_ids: list[int]) -> None: ...

    def on_lost(self, connection: "WorkerConnection", cause: str) -> None: ...

    def on_error(self, error: Exception) -> None:
        """Its job has failed for good, or one of its other methods has raised this."""


class WorkerConnection:
    def __init__(self, address: str, call: Any, first: pb.AttachResponse) -> None:
        self.info = info = first.info
        self.peer = Peer(id=info.id, boot_id=info.boot_id, address=address)
        self.tag = zlib.crc32(info.boot_id.encode())  # names it in a resume token
        self.is_canary = info.canary
        self.track = "canary" if info.canary else "stable"
        self.root = chain_root(info.fingerprint)
        self.revision = tuple(
            f"{k}={v}" for k, v in sorted(info.fingerprint.items()) if k not in _HARMLESS
        )
        self.worker = Worker(
            id=info.id,
            role=info.role,
            kv_key=self.root + info.fingerprint.get("protocol", "").encode(),
            layout=_cache_layout(info),
            max_model_len=info.max_model_len,
            max_num_seqs=info.max_num_seqs,
            chunk_tokens=info.max_num_batched_tokens,
            chunk_tokens_beside_decode=info.max_prefill_beside_decode,
            pool=info.pool,
            shapes=frozenset(info.shapes),
            min_prompt_tokens=info.min_prompt_tokens,
            cost=_step_cost(first.report.cost),
        )
        self._read_report(first.report)
        self.alive = True
        self.is_silent = False  # for the liveness timeout, or longer
        self.has_failed = False  # it ended for a stall or an error, and not for the network
        self.fate = Fate(info.id, info.boot_id)
        self._call = call
        self._receivers: dict[int, Receiver] = {}
        self._users: dict[Receiver, None] = {}  # that have a job here, or need blocks from here
        self.heard_s = time.monotonic()
        self._job_ids = itertools.count()
        self._outgoing = pb.AttachRequest()
        self._has_commands = asyncio.Event()
        self._pacer = Pacer()
        self._loads = LoadExchange(self.worker.account)

    @property
    def draining(self) -> bool:
        return self.alive and self.report.state == "draining"

    @property
    def takes_work(self) -> bool:
        return self.alive and not self.report.state

    def hold(self, user: Receiver) -> None:
        """Stays connected to a draining worker until `release`. The user is told of a loss."""
        self._users[user] = None

    def release(self, user: Receiver) -> None:
        self._users.pop(user, None)

    def ask_to_drain(self) -> None:
        self._outgoing.drain = True
        self._has_commands.set()

    def submit(self, job: pb.Job, receiver: Receiver) -> int:
        job.id = next(self._job_ids)
        self._receivers[job.id] = receiver
        self._outgoing.jobs.add().CopyFrom(job)  # `append` would serialise it, and parse it
        self._has_commands.set()
        return job.id

    def forget(self, job_id: int) -> None:
        self._receivers.pop(job_id, None)

    def cancel(self, job_id: int) -> None:
        self._outgoing.cancelled.append(job_id)
        self._has_commands.set()

    def close_stream(self, key: bytes, was_counted: bool) -> None:
        """The worker may soon forget its output. It is told with the next news, or report."""
        self._outgoing.closed.add(key=key, was_counted=was_counted)

    def note_load(self) -> None:
        """The worker passes it on to the other routers."""
        if self.worker.account.others is not None:
            self._has_commands.set()

    async def run(
        self, timeout_s: float, on_new_info: Callable[[], None], hears_others: Callable[[], bool]
    ) -> None:
        """Carry jobs until the worker has drained, fails, stalls or falls silent.

        While no other worker is heard, the fault may be the router's own, and the streams have
        nowhere better to go. So that silence counts only a tenth.
        """
        silence = watch_for_stall(
            lambda: self.heard_s,
            lambda: timeout_s,
            weight=lambda: 1 if hears_others() else 1 / FATAL_TIMEOUTS,
        )
        try:
            await first_to_end(
                self._receive(on_new_info), self._send(), self._mark_silence(timeout_s), silence
            )
        except Exception as error:
            self.has_failed |= not (
                isinstance(error, grpc.aio.AioRpcError) and error.code() in _CUTS
            )
            raise
        finally:
            self._end()

    async def _mark_silence(self, timeout_s: float) -> None:
        while True:
            await watch_for_stall(lambda: self.heard_s, lambda: timeout_s)
            self.is_silent = True

    def _end(self) -> None:
        if self.alive and not self.draining:
            self.fate.note_loss()
        self.alive = False
        self.has_failed |= self.report.state == "stalled"
        users, self._users = self._users, {}
        for user in users:
            _tell(user, user.on_lost, self, "was lost")
        self._pacer.release()

    async def _receive(self, on_new_info: Callable[[], None]) -> None:
        while isinstance(response := await self._call.read(), pb.AttachResponse):
            self.heard_s, self.is_silent = time.monotonic(), False
            if response.HasField("info"):
                self._read_info(response.info)
                on_new_info()
            self._deliver(response)
            if self.report.state == "stalled" or (self.report.state and not self._users):
                break
        self._end()

    async def _send(self) -> None:
        while True:
            await self._has_commands.wait()
            self._has_commands.clear()
            request, self._outgoing = self._outgoing, pb.AttachRequest()
            if self.worker.account.others is not None:
                request.load.CopyFrom(self._loads.tell(time.monotonic() * 1e3))
            try:
                await self._call.write(request)
            except asyncio.InvalidStateError:  # the call has ended
                return

    def _read_info(self, info: pb.WorkerInfo) -> None:
        """Makes new facts on the same account, so a route that was chosen keeps its old roles."""
        self.info = info
        self.worker = dataclasses.replace(
            self.worker,
            role=info.role,
            max_num_seqs=info.max_num_seqs,
            chunk_tokens=info.max_num_batched_tokens,
            chunk_tokens_beside_decode=info.max_prefill_beside_decode,
        )

    def _read_report(self, report: pb.WorkerReport) -> None:
        self.report = report
        worker, blocks = self.worker, report.blocks
        worker.cost, worker.pull_block_ms = _step_cost(report.cost), report.pull_block_ms
        # A newer worker may have a tier that this router does not know.
        reload_ms = report.reload_block_ms
        worker.reload_block_ms = {
            TIERS[name]: ms for name, ms in reload_ms.items() if name in TIERS
        }
        worker.total_blocks, worker.used_blocks = blocks.total, blocks.in_use
        worker.free_blocks, worker.spare_blocks = blocks.free, blocks.spare

    def _deliver(self, response: pb.AttachResponse) -> None:
        receivers, held = self._receivers, self._pacer.held
        if response.HasField("others"):
            self._loads.hear(response.others, self.heard_s * 1e3)
        if response.HasField("report"):
            self._read_report(response.report)
            self._loads.fade(self.heard_s * 1e3)
            if self._loads.has_news(self.heard_s * 1e3):
                self.note_load()
            if self._outgoing.closed:
                self._has_commands.set()
        for start in response.starts:
            if receiver := receivers.get(start.job_id):
                _tell(receiver, receiver.on_start, start)
        for scored in response.scores:
            if receiver := receivers.get(scored.job_id):
                _tell(receiver, receiver.on_score, scored.score)
        runs = defaultdict[int, list[int]](list)
        for job_id, token_id in zip(response.job_ids, response.token_ids, strict=True):
            runs[job_id].append(token_id)
        for job_id, run in runs.items():
            if receiver := receivers.get(job_id):
                _tell(receiver, receiver.on_tokens, run)
                held[receiver.changed] = None
        for job_id in response.taken_over:
            if receiver := receivers.pop(job_id, None):
                receiver.on_error(ResumedElsewhereError())
        for job_id, cause in response.refused.items():
            if receiver := receivers.pop(job_id, None):
                _tell(receiver, receiver.on_lost, self, f"refused it ({cause})")
        for job_id, cause in response.failed.items():
            if receiver := receivers.pop(job_id, None):
                kind = WorkerError if job_id in response.server_faults else InvalidRequestError
                receiver.on_error(kind(cause))
        self._pacer.release()


def _tell(receiver: Receiver, method: Callable[..., None], *arguments: object) -> None:
    """An error in one request must not end the connection that it shares with the others."""
    try:
        method(*arguments)
    except Exception as error:
        receiver.on_error(error)


def _cache_layout(info: pb.WorkerInfo) -> CacheLayout:
    groups = tuple(
        CacheGroup(
            cast(Kind, group.kind), group.layers, group.parts, group.part_bytes, group.window
        )
        for group in info.cache_groups
    )
    ranks = max(len(info.rank_pids), 1)
    return CacheLayout(int(info.fingerprint["block_size"]), groups or (CacheGroup(),), ranks)


def _step_cost(fit: pb.CostFit) -> StepCost:
    prices = fit.ms_per_attended_token, fit.prompt_share, fit.ms_per_prompt_pair
    return StepCost(dict(fit.ms_by_tokens), *prices)
