"""The router's connection to one boot of one worker."""

import asyncio
import itertools
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import grpc

from splitserve.core.block_hash import chain_root
from splitserve.core.errors import InvalidRequestError, ResumedElsewhereError, WorkerError
from splitserve.core.tasks import first_to_end
from splitserve.router.workers.facts import apply_report, with_new_info, worker_of
from splitserve.router.workers.fate import Fate
from splitserve.router.workers.load_exchange import LoadExchange
from splitserve.router.workers.silence import OVERDUE_SHARE, Silence
from splitserve.router.workers.terms import DEFAULT_TERMS, Terms
from splitserve.router.workers.wake_queue import WakeQueue
from splitserve.v1 import decode_pb2 as pb
from splitserve.v1.prefill_pb2 import Peer
from splitserve.v1.score_pb2 import Score

# Workers that differ only in these give the same answers, but for rounding. Any other key of the
# fingerprint, even one that this router does not know, makes another revision.
_HARMLESS = ("protocol", "dtype", "layout", "block_size")
# How a call ends when its connection does. gRPC gives INTERNAL if a write is the first to notice.
_CUTS = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)


class Receiver(Protocol):
    changed: asyncio.Event  # set after `on_tokens`

    def on_start(self, start: pb.JobStart) -> None: ...

    def on_score(self, score: Score) -> None: ...

    def on_tokens(self, token_ids: list[int]) -> None: ...

    def on_lost(self, connection: "WorkerConnection", cause: str) -> None: ...

    def on_error(self, error: Exception) -> None:
        """Its job has failed for good, or one of its other methods has raised this."""


class WorkerConnection:
    def __init__(
        self,
        address: str,
        call: Any,
        first: pb.AttachResponse,
        terms: Terms = DEFAULT_TERMS,
        wake_queue: WakeQueue | None = None,
    ) -> None:
        self.info = info = first.info
        self.peer = Peer(id=info.id, boot_id=info.boot_id, address=address)
        self.tag = zlib.crc32(info.boot_id.encode())  # names it in a resume token
        self.is_canary = info.canary
        self.track = "canary" if info.canary else "stable"
        self.root = chain_root(info.fingerprint)
        self.revision = tuple(
            f"{k}={v}" for k, v in sorted(info.fingerprint.items()) if k not in _HARMLESS
        )
        self.worker = worker_of(info, self.root, first.report)
        self.report = first.report
        apply_report(self.worker, first.report)
        self.loads = LoadExchange(self.worker.account)
        self.alive = True
        self.is_overdue = False  # it has owed a message for so long that it is probably lost
        self.is_silent = False  # for the liveness timeout, or longer
        self.has_failed = False  # it ended for a stall or an error, and not for the network
        self.fate = Fate(info.id, info.boot_id)
        self._call = call
        self._wake_queue = wake_queue or WakeQueue()
        self._receivers: dict[int, Receiver] = {}
        self._users: dict[Receiver, None] = {}  # that have a job here, or need blocks from here
        self.heard_s = time.monotonic()
        self._job_ids = itertools.count()
        self._outgoing = pb.AttachRequest()
        self._has_commands = asyncio.Event()
        self._terms = terms
        self._told = DEFAULT_TERMS
        self._told_watches: bool | None = None
        self._silence = Silence()
        self._is_lost = asyncio.Event()
        self._on_change: Callable[[], None] = lambda: None

    @property
    def draining(self) -> bool:
        return self.alive and self.report.state == "draining"

    @property
    def takes_work(self) -> bool:
        return self.alive and not self.report.state

    @property
    def jobs(self) -> int:
        return len(self._receivers)

    @property
    def due_s(self) -> float:
        """When its next report was due. Until then, its silence meant nothing."""
        return self.heard_s + self._told.report_s - DEFAULT_TERMS.report_s

    @property
    def owes_message(self) -> bool:
        return self._silence.owed_s > 0

    def hold(self, user: Receiver) -> None:
        """Stays connected to a draining worker until `release`. The user is told of a loss."""
        self._users[user] = None

    def release(self, user: Receiver) -> None:
        self._users.pop(user, None)

    def ask_to_drain(self) -> None:
        self._outgoing.drain = True
        self._has_commands.set()

    def ask_for_report(self) -> None:
        self._outgoing.wants_report = True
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

    def close_stream(self, key: bytes, attempt: int, was_counted: bool) -> None:
        """The worker may soon forget its output. Unless that was counted, the news can wait."""
        self._outgoing.closed.add(key=key, attempt=attempt, was_counted=was_counted)
        if was_counted:
            self._has_commands.set()

    def note_load(self) -> None:
        """The worker passes it on to the other routers."""
        if self.worker.account.others is not None:
            self._has_commands.set()

    def tick(self, terms: Terms, timeout_s: float, hears_others: bool) -> None:
        silence, told = self._silence, self._told
        if silence.tick(self.heard_s, told.report_s, bool(self._users), hears_others):
            self.ask_for_report()
        self.is_overdue = silence.owed_s >= OVERDUE_SHARE * timeout_s
        self.is_silent = silence.owed_s >= timeout_s
        if silence.blamed_s >= timeout_s:
            self._is_lost.set()
        self._terms = terms
        if (
            self._outgoing.closed
            or self._told_watches != self.worker.account.is_home
            or (terms != told if self._receivers else terms.report_s != told.report_s)
        ):
            self._has_commands.set()
        elif self._users:
            self._tell_new_load()

    async def run(self, on_change: Callable[[], None]) -> None:
        """Carry jobs until the worker has drained, fails, stalls or falls silent.

        `on_change` is called at once when its info or its state changes, and when it ends.
        """
        self._on_change = on_change
        self._has_commands.set()  # for the terms
        try:
            await first_to_end(self._receive(), self._send(), self._is_lost.wait())
        except Exception as error:
            self.has_failed |= not (
                isinstance(error, grpc.aio.AioRpcError) and error.code() in _CUTS
            )
            raise
        finally:
            self._end()

    def _end(self) -> None:
        if self.alive and not self.draining:
            self.fate.note_loss()
        self.alive = False
        self.has_failed |= self.report.state == "stalled"
        self._on_change()  # first, or its users might be placed here again
        users, self._users = self._users, {}
        for user in users:
            _tell(user, user.on_lost, self, "was lost")

    async def _receive(self) -> None:
        while isinstance(response := await self._call.read(), pb.AttachResponse):
            self.heard_s, self.is_silent = time.monotonic(), False
            if response.HasField("info"):
                self.info = response.info
                self.worker = with_new_info(self.worker, self.info)
                self._on_change()
            self._deliver(response)
            if self.report.state == "stalled" or (self.report.state and not self._users):
                break
        self._end()

    async def _send(self) -> None:
        while True:
            await self._has_commands.wait()
            self._has_commands.clear()
            request, self._outgoing = self._outgoing, pb.AttachRequest()
            self._add_terms(request)
            if self.worker.account.others is not None:
                request.load.CopyFrom(self.loads.tell(time.monotonic() * 1e3))
            try:
                await self._call.write(request)
            except asyncio.InvalidStateError:  # the call has ended
                return

    def _add_terms(self, request: pb.AttachRequest) -> None:
        terms, watches = self._terms, self.worker.account.is_home
        if terms != self._told or watches != self._told_watches:
            self._told, self._told_watches = terms, watches
            request.terms.report_ms = round(terms.report_s * 1e3)
            request.terms.hold_ms, request.terms.watches = terms.hold_ms, watches

    def _tell_new_load(self) -> None:
        if self.worker.account.others is not None and self.loads.has_news(time.monotonic() * 1e3):
            self._has_commands.set()

    def _read_report(self, report: pb.WorkerReport) -> None:
        state, self.report = self.report.state, report
        apply_report(self.worker, report)
        if report.state != state:
            self._on_change()

    def _deliver(self, response: pb.AttachResponse) -> None:
        receivers = self._receivers
        if response.HasField("others"):
            is_quiet = self._told.report_s > DEFAULT_TERMS.report_s
            self.loads.hear(response.others, self.heard_s * 1e3, is_quiet)
        if response.HasField("report"):
            self._read_report(response.report)
            self.loads.fade(self.heard_s * 1e3)
            if not self._users:  # or else the next tick does it
                self._tell_new_load()
        for start in response.starts:
            if receiver := receivers.get(start.job_id):
                _tell(receiver, receiver.on_start, start)
                receiver.changed.set()  # a first token waits for no other stream
        for scored in response.scores:
            if receiver := receivers.get(scored.job_id):
                _tell(receiver, receiver.on_score, scored.score)
        for job_id, run in _runs(response):
            if receiver := receivers.get(job_id):
                _tell(receiver, receiver.on_tokens, run)
                self._wake_queue.wake(receiver.changed)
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


def _runs(response: pb.AttachResponse) -> Iterable[tuple[int, list[int]]]:
    """Each job's new tokens."""
    token_ids = response.token_ids[:]
    if lengths := response.run_lengths[:]:
        bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return zip(response.job_ids[:], [token_ids[at:end] for at, end in bounds], strict=True)
    runs = defaultdict[int, list[int]](list)
    for job_id, token_id in zip(response.job_ids[:], token_ids, strict=True):
        runs[job_id].append(token_id)
    return runs.items()


def _tell(receiver: Receiver, method: Callable[..., None], *arguments: object) -> None:
    """An error in one request must not end the connection that it shares with the others."""
    try:
        method(*arguments)
    except Exception as error:
        receiver.on_error(error)
