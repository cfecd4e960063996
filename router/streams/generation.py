"""A sequence of tokens that some worker is continuing, and the one way to start or resume it."""

import asyncio
import time
from array import array
from typing import NamedTuple

from splitserve.core.block_hash import PackedIds
from splitserve.core.errors import UnavailableError
from splitserve.router.admission.request import Subrequest
from splitserve.router.routing.assignment import Assignment
from splitserve.router.routing.candidates import Bounds
from splitserve.router.routing.dispatch import Assigner, Dispatcher
from splitserve.router.routing.retries import Retries
from splitserve.router.streams.job_tokens import add_token_ids
from splitserve.router.workers.connection import WorkerConnection
from splitserve.v1.decode_pb2 import Job, JobStart, Keep, WorkerInfo
from splitserve.v1.score_pb2 import Score

# The fields of a job that change its answer and that some releases lack, with a client's names.
_LATER_FIELDS = {"bad_words": "bad_words", "allowed_token_mask": "allowed_token_ids"}


class FirstStart(NamedTuple):
    """The attempt that gave a generation's first token."""

    assignment: Assignment
    start: JobStart


class Generation:
    """Tokens are taken in as they arrive, whether or not its client reads them."""

    def __init__(self, request: Subrequest, changed: asyncio.Event, choice: int = 0) -> None:
        self.request = request
        self.changed = changed
        self.token_ids: list[int] = []
        self.scores: list[Score] = []
        self.max_tokens = max(request.max_tokens, 1)
        self.parks = False  # whether its worker keeps its blocks, for forks, until `close`
        self.finish_reason: str | None = None
        self.assignment: Assignment | None = None  # of the latest attempt
        self.running = False
        self.first_start: FirstStart | None = None
        self.cached_tokens = len(request.prompt_ids)  # that no attempt has computed
        self.retries = Retries(request)
        self.notes: list[str] = []  # of the workers that it has left
        self.keep: Keep | None = None  # asks its workers to keep its output
        self.keepers: dict[WorkerConnection, None] = {}  # that were asked
        self.last_keeper: WorkerConnection | None = None  # of an earlier router; it starts there
        self.revision: tuple[str, ...] | None = None  # that made the tokens that it was given
        self._choice = choice
        self._charged_tokens = 0  # of its output; recalled ones were charged when they were made
        self._job_id = 0
        self._failure: Exception | None = None
        self._precopy: Generation | None = None
        self._precopied_blocks: int | None = None  # that it had when its pre-copy ended

    @property
    def runs_in_place(self) -> bool:
        return self.running and self.assignment is not None and not self.assignment.decode.draining

    async def keep_running(self, assigner: Assigner, parent: "Generation | None") -> None:
        """A parent has computed all but this one's last token. It starts where those blocks are."""
        if self.finish_reason:
            return
        if self.running:
            assert self.assignment
            if self.assignment.decode.draining and self.assignment.started:
                self._move(assigner.track_of(self.assignment.decode), self.assignment.decode)
            return
        if self._failure:
            raise self._failure
        await self.retries.begin_try(assigner.suspects, not (self.assignment or parent))
        request, sampling = self.request, self.request.sampling
        token_ids = self._known_ids()
        job = Job(score_prompt=sampling.scores_prompt and not (parent or self.token_ids))
        assignment = None
        keeper, self.last_keeper = self.last_keeper, None
        if keeper and keeper.takes_work:
            bounds = Bounds(keeper.revision, keeper.info.boot_id, may_hand_off=False)
            dispatcher = assigner.track_of(keeper)
            assignment = await dispatcher.try_assign(request, token_ids, False, bounds)
        home = parent.assignment if parent and not (self.assignment or assignment) else None
        if home and home.decode.draining:
            assignment = assigner.track_of(home.decode).assign_move(request, token_ids, home.decode)
        if parent and home and home.decode.alive and not assignment:
            assignment = assigner.track_of(home.decode).assign_beside(home, request, len(token_ids))
            job.parent_id = parent._job_id
        if not assignment:
            assignment = await self._assign(assigner, parent, cacheable=not job.score_prompt)
        self._submit(assignment, job)

    def close(self) -> None:
        """Free whatever a worker still holds for it."""
        self.stop()
        self.parks = False

    def stop(self) -> None:
        """End this attempt. `keep_running` makes another."""
        if self.assignment and (self.running or self.parks):
            self.assignment.decode.cancel(self._job_id)
            self.assignment.decode.release(self)
        self._settle()

    def on_start(self, start: JobStart) -> None:
        assert self.assignment
        self.assignment.start()
        self._release_sources()
        self._charged_tokens = len(self.token_ids) + start.recalled_tokens
        self.first_start = self.first_start or FirstStart(self.assignment, start)
        self.cached_tokens = min(self.cached_tokens, start.cached_tokens)

    def on_score(self, score: Score) -> None:
        self.scores.append(score)

    def on_tokens(self, token_ids: list[int]) -> None:
        self._append(token_ids)

    def on_lost(self, connection: WorkerConnection, cause: str) -> None:
        """A lost source counts too, or the decode worker would wait out its timeout for it."""
        if not self.running:
            return
        assert self.assignment
        self.request.context.losses += 1
        self.notes.append(f"resumed after {connection.info.id} {cause}")
        if connection in (self.assignment.decode, self.assignment.computer):
            self.retries.note_loss(self.assignment, connection, cause)
            if connection is not self.assignment.decode:  # which has begun the prompt itself
                self.request.context.quarantine_worker = self.assignment.decode.info.boot_id
        self.stop()
        self.changed.set()

    def on_error(self, error: Exception) -> None:
        self._failure = error
        self.finish_reason = None
        self.stop()
        self.changed.set()

    def _append(self, token_ids: list[int]) -> list[int]:
        """Takes the tokens up to its end, and gives those."""
        room, stop_ids = self.max_tokens - len(self.token_ids), self.request.stop_token_ids
        if len(token_ids) >= room:
            token_ids, self.finish_reason = token_ids[:room], "length"
        if not stop_ids.isdisjoint(token_ids):
            last = next(at for at, token_id in enumerate(token_ids) if token_id in stop_ids)
            token_ids, self.finish_reason = token_ids[: last + 1], "stop"
        self.token_ids += token_ids
        if self.running and (made := len(self.token_ids) - self._charged_tokens) > 0:
            self.request.context.quota.spent_tokens += made
            self._charged_tokens += made
        if self.finish_reason:
            self._settle()
        self.retries.note_tokens(len(token_ids), is_last=bool(self.finish_reason))
        return token_ids

    async def _assign(
        self, assigner: Assigner, parent: "Generation | None", cacheable: bool
    ) -> Assignment:
        """An answer is wholly one revision's, and a request that may crash workers keeps to one."""
        request, is_suspect = self.request, self.retries.is_suspect
        first = self.first_start or (parent and parent.first_start)
        revision = first.assignment.decode.revision if first else self.revision
        bounds = Bounds(
            revision,
            request.context.quarantine_worker if is_suspect else "",
            self.retries.may_hand_off,
        )
        assignment = await assigner.assign(request, self._known_ids(), cacheable, bounds)
        if is_suspect:
            request.context.quarantine_worker = assignment.decode.info.boot_id
        return assignment

    def _submit(self, assignment: Assignment, job: Job) -> None:
        request, worker = self.request, assignment.decode.info
        if ignored := _ignored_by(worker, request.job):
            assignment.end(self._known_ids(), request.cache_salt)
            raise UnavailableError(
                f"{worker.id} is of an older release, which would ignore {ignored}; "
                "try again when the upgrade has ended"
            )
        job.MergeFrom(request.job)
        add_token_ids(job, self._known_ids())
        job.prompt_tokens, job.max_tokens = len(request.prompt_ids), self.max_tokens
        job.choice, job.parks = self._choice, self.parks
        job.origin.request_id = request.context.request_id
        if not (request.sampling.use_beam_search and self.token_ids):  # or each token has a span
            job.origin.traceparent = request.context.traceparent
        if self.keep:
            job.keep.CopyFrom(self.keep)
            self.keepers[assignment.decode] = None
        if source := assignment.source():
            job.source.CopyFrom(source)
        if (deadline_s := request.context.deadline_s) is not None:
            job.timeout_ms = (deadline_s - time.monotonic()) * 1e3
            job.claim.slack_ms = job.timeout_ms - assignment.service_ms
        if self.token_ids:  # a stream is waiting
            job.claim.slack_ms = 0
        self.assignment = assignment
        self.running = True
        self._job_id = assignment.decode.submit(job, self)
        for connection in (assignment.decode, *assignment.sources):
            connection.hold(self)

    def _move(self, dispatcher: Dispatcher, origin: WorkerConnection) -> None:
        """It goes on while a pre-copy takes its blocks to a peer, and follows at a new block.

        So it pauses only for the few blocks that are newer, and has one token to compute.
        """
        prompt_ids, precopy = self.request.prompt_ids, self._precopy
        size = origin.worker.block_size
        token_ids = self._known_ids()
        blocks = (len(token_ids) - 1) // size
        if not precopy or not precopy.assignment or not precopy.assignment.decode.takes_work:
            self._end_precopy()
            token_ids = token_ids[: max(blocks * size + 1, len(prompt_ids))]
            if assignment := dispatcher.assign_move(self.request, token_ids, origin):
                self._precopy = precopy = Generation(self.request, self.changed, self._choice)
                precopy.token_ids = token_ids[len(prompt_ids) :].tolist()
                precopy.parks = True
                precopy.max_tokens = len(precopy.token_ids) + 1
                precopy._submit(assignment, Job())
        elif self._precopied_blocks is None:
            self._precopied_blocks = None if precopy.running else blocks
        elif blocks > self._precopied_blocks:
            assignment = dispatcher.assign_move(
                self.request, token_ids, origin, precopy.assignment.decode
            )
            assert assignment
            self.stop()
            self.notes.append(f"moved from {origin.info.id}, which was draining")
            self._submit(assignment, Job())

    def _known_ids(self) -> PackedIds:
        return self.request.prompt_ids + array("i", self.token_ids)

    def _end_precopy(self) -> None:
        if self._precopy:
            self._precopy.close()
        self._precopy = self._precopied_blocks = None

    def _release_sources(self) -> None:
        for connection in self.assignment.sources if self.assignment else ():
            connection.release(self)

    def _settle(self) -> None:
        self.retries.end_try()
        self._end_precopy()
        if self.assignment and self.running:
            self.running = False
            self._release_sources()
            self.assignment.decode.forget(self._job_id)
            if not self.parks:
                self.assignment.decode.release(self)
            self.assignment.end(self._known_ids(), self.request.cache_salt)


def _ignored_by(worker: WorkerInfo, job: Job) -> str:
    used = (field for field in _LATER_FIELDS if getattr(job, field))
    return " and ".join(_LATER_FIELDS[field] for field in used if field not in worker.job_fields)
