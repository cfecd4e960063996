"""Prices each route for one request, in milliseconds, from the workers' fitted costs."""

import math
from itertools import islice
from typing import NamedTuple

from splitserve.core.block_hash import reusable_blocks
from splitserve.core.holding import Holding
from splitserve.core.overtaking import (
    LONG_SHARE,
    SHARED_STEP,
    is_short_prompt,
    may_take_kept_slot,
    open_slots,
)
from splitserve.core.tenancy import DEFAULT_TENANT
from splitserve.router.placement.facts import KnownPrefix, RequestFeatures, RouteCandidate, Worker
from splitserve.router.placement.load import WorkerLoad

_LEASE_MS = 3.0  # the round trips to a peer
_QUIET_STEPS = 64  # a worker that generates is assumed to get a request at least this often
_FIRST_REUSE_ODDS = 0.25  # of a cached block that has had no hit, against one that has
_NOTHING = Holding(0, 0, 0)


class PrefillEstimate(NamedTuple):
    """A prompt's computing on one worker."""

    worker: Worker
    holder: Worker | None
    awaited_blocks: int
    wait_ms: float
    work_ms: float
    inflicted_ms: float  # on the streams there, all together
    cost_ms: float  # those three, the delay to prompts that arrive meanwhile, and wasted work
    is_short_prompt: bool


class _Start(NamedTuple):
    """The blocks that a worker could begin a prompt from."""

    holder: Worker | None  # that it pulls them from, unless they are its own
    blocks: int
    ready_ms: float
    awaited_blocks: int = 0


class _Decoding(NamedTuple):
    """An answer's generating on one worker."""

    stream: WorkerLoad
    room_ms: float  # its wait for a running slot and for blocks
    tpot_ms: float
    cost_ms: float


class Estimates:
    def __init__(self, features: RequestFeatures, now_ms: float) -> None:
        self.holders = sorted(features.holdings, key=features.holdings.__getitem__, reverse=True)
        self._features = features
        self._now_ms = now_ms
        self._sides: dict[Worker, _Side] = {}
        self._sources: dict[bytes, list[_Start]] = {}

    def load(self, worker: Worker) -> WorkerLoad:
        return self._side(worker).load

    def uncached_tokens(self, worker: Worker) -> int:
        return self._features.prompt_tokens - self._side(worker).blocks * worker.block_size

    def prefills(self, worker: Worker, *, for_peer: bool, may_pull: bool) -> list[PrefillEstimate]:
        """First from what the worker has itself, then after a pull from each useful holder."""
        side, size = self._side(worker), worker.block_size
        end = side.whole_blocks * size if for_peer else self._features.prompt_tokens
        own_ms = side.load.backlog_ms if worker in self._features.promises else 0
        starts = [_Start(None, side.blocks, own_ms)]
        if may_pull:
            starts += [each for each in self._best_sources(worker) if each.holder is not worker][:1]
            for computer, blocks in self._features.promises.items():
                if computer.kv_key == worker.kv_key:
                    starts.append(_Start(computer, blocks, self.load(computer).backlog_ms, blocks))
        known_blocks = max([start.blocks for start in starts])
        prefills = []
        for holder, blocks, ready_ms, awaited in starts:
            if holder and blocks <= side.blocks:
                continue
            if holder:
                moved = worker.layout.moved_blocks(side.blocks, blocks)
                ready_ms += _LEASE_MS + moved * worker.pull_block_ms
            tokens = end - blocks * size
            queue_ms = side.queue_ms(tokens)
            is_short = is_short_prompt(tokens, worker.chunk_tokens)
            wait_ms = max(side.reload_ms + ready_ms, queue_ms) + side.step_ms / 2
            work_ms, inflicted_ms = side.compute_ms(blocks * size, end)
            later_ms = side.prompts_per_ms * work_ms * (queue_ms + work_ms / 2)
            later_ms += min(side.load.backlog_ms - queue_ms, work_ms)  # and to one overtaken
            wasted_ms = (known_blocks - blocks) * side.block_ms
            cost_ms = wait_ms + work_ms + inflicted_ms + later_ms + wasted_ms
            prefills.append(
                PrefillEstimate(
                    worker, holder, awaited, wait_ms, work_ms, inflicted_ms, cost_ms, is_short
                )
            )
        return prefills

    def local(self, prefill: PrefillEstimate) -> RouteCandidate:
        worker, holder, awaited, wait_ms, work_ms, inflicted_ms, cost_ms, is_short = prefill
        stream, room_ms, tpot_ms, stream_ms = self._side(worker).generating()
        tpot_ms += inflicted_ms / max(self.load(worker).output_tokens, 1)
        ttft_ms, cost_ms = room_ms + wait_ms + work_ms, room_ms + cost_ms + stream_ms
        ttft_ms += worker.account.overhead_ms[False]
        return RouteCandidate(
            worker, None, holder, awaited, work_ms, stream, ttft_ms, tpot_ms, cost_ms, is_short
        )

    def handoff(self, prefill: PrefillEstimate, decode: Worker) -> RouteCandidate:
        source, holder, awaited, wait_ms, work_ms, _, cost_ms, is_short = prefill
        side = self._side(decode)
        if side.blocks >= side.whole_blocks:  # so it will not ask
            (here,) = self.prefills(decode, for_peer=False, may_pull=False)
            return self.local(here)._replace(prefill=source, work_ms=0)
        stream, room_ms, tpot_ms, stream_ms = side.generating()
        # Chunks move while the next is computed, so only the last one is waited for.
        layout, size = decode.layout, decode.block_size
        blocks = layout.moved_blocks(side.blocks, side.whole_blocks)
        early = max(side.whole_blocks - side.blocks - source.chunk_tokens / size, 0)
        last_ms = (blocks - early * layout.shared_blocks(1)) * decode.pull_block_ms
        move_ms = _LEASE_MS + max(blocks * decode.pull_block_ms - work_ms, last_ms)
        filled_ms = side.reload_ms + wait_ms + work_ms + move_ms + side.step_ms / 2
        tail_ms, inflicted_ms = side.compute_ms(side.whole_blocks * size, side.prompt_tokens)
        queue_ms = side.queue_ms(side.prompt_tokens - side.whole_blocks * size)
        ttft_ms = room_ms + max(filled_ms, queue_ms) + side.step_ms / 2 + tail_ms
        cost_ms += ttft_ms - wait_ms - work_ms + inflicted_ms + stream_ms
        ttft_ms += decode.account.overhead_ms[True]
        return RouteCandidate(
            decode, source, holder, awaited, work_ms, stream, ttft_ms, tpot_ms, cost_ms, is_short
        )

    def _side(self, worker: Worker) -> "_Side":
        if not (side := self._sides.get(worker)):
            side = self._sides[worker] = _Side(worker, self._features, self._now_ms)
        return side

    def _best_sources(self, reader: Worker) -> list[_Start]:
        """The holders that are worth pulling from, the most useful first."""
        if reader.kv_key not in self._sources:
            holdings, block_ms = self._features.holdings, self._side(reader).block_ms
            longest = islice((w for w in self.holders if w.kv_key == reader.kv_key), 2)
            sources = [_Start(w, holdings[w].blocks, self._side(w).pin_ms()) for w in longest]
            self._sources[reader.kv_key] = sorted(
                sources, key=lambda x: x.ready_ms - x.blocks * block_ms
            )
        return self._sources[reader.kv_key]


class _Side:
    """One worker, as this request finds it."""

    def __init__(self, worker: Worker, features: RequestFeatures, now_ms: float) -> None:
        self._worker = worker
        self._features = features
        cost = worker.cost
        self.prompt_tokens = features.prompt_tokens
        self.whole_blocks = reusable_blocks(features.prompt_tokens, worker.block_size)
        blocks, on_device, tier = features.holdings.get(worker, _NOTHING)
        chunk_ms = cost.predict_ms(0, 0, worker.chunk_tokens)
        chunk_ms += cost.pairs_ms(worker.chunk_tokens * features.prompt_tokens / 2)
        load = worker.account.load(now_ms)
        work_ms = chunk_ms * features.prompt_tokens / worker.chunk_tokens
        if (ahead := worker.account.backlog_ahead(features.tenancy, work_ms)) < 1:
            backlog_ms = min(ahead * load.backlog_ms + SHARED_STEP * chunk_ms / 2, load.backlog_ms)
            load = load._replace(
                backlog_ms=backlog_ms, short_prompt_ms=ahead * load.short_prompt_ms
            )
        self.load, self._work_ms = load, work_ms
        self.block_ms = chunk_ms * worker.block_size / worker.chunk_tokens  # to compute one
        reload_block_ms = worker.reload_block_ms.get(tier, 0)
        blocks = blocks if reload_block_ms < self.block_ms else on_device
        self.reload_ms = worker.layout.moved_blocks(on_device, blocks) * reload_block_ms
        promised = features.promises.get(worker, 0)
        self.blocks, self._on_device = max(blocks, promised), max(on_device, promised)
        # The streams that run beside the prompt, and later beside the answer.
        now = self._later = self._batch(load.streams, load.context_tokens)
        uncached_tokens = features.prompt_tokens - self.blocks * worker.block_size
        if load.late_streams and is_short_prompt(uncached_tokens, worker.chunk_tokens):
            context = load.context_tokens - load.late_context_tokens
            now = self._batch(load.streams - load.late_streams, context)
        # A prefill worker sees too few chats to keep its steps short for them.
        runs_alone = features.passes_flood and worker.role != "prefill"
        runs_alone = runs_alone and is_short_prompt(uncached_tokens, worker.chunk_tokens)
        if runs_alone:  # in a step that has only its own tenant's streams beside it
            own = worker.account.streams_of(features.tenancy)
            now = self._batch(own, load.context_tokens * own / max(load.streams, 1))
            wait_ms = min(load.backlog_ms, cost.predict_ms(1, 0))
            self.load = load = load._replace(
                backlog_ms=wait_ms, short_prompt_ms=wait_ms, prompts_per_ms=0
            )
        self._streams, self._context, self.step_ms = now
        # The prompt tokens in a step beside them. Where they fill it, one of them ends first.
        left_tokens = max(worker.chunk_tokens - self._streams, 1)
        beside_decode = worker.chunk_tokens if runs_alone else worker.chunk_tokens_beside_decode
        self._mixed_tokens = min(beside_decode, left_tokens)
        self.prompts_per_ms = load.prompts_per_ms
        if worker.role != "prefill":
            self.prompts_per_ms += 1 / (_QUIET_STEPS * cost.predict_ms(1, 0))
        self._generating: _Decoding | None = None

    def queue_ms(self, tokens: int) -> float:
        """What the prompts that are there already add to the time for so many tokens."""
        worker, load = self._worker, self.load
        if load.backlog_ms <= load.short_prompt_ms or not is_short_prompt(
            tokens, worker.chunk_tokens
        ):
            return load.backlog_ms
        chunk = self._mixed_tokens if self.step_ms else worker.chunk_tokens
        step_ms = self._mixed_ms() if self.step_ms else worker.cost.predict_ms(0, 0, chunk)
        steps = math.ceil(tokens / (chunk * (1 - LONG_SHARE)))
        # Half of the step under way, and the long prompts' share of those that follow.
        return min(load.backlog_ms, load.short_prompt_ms + step_ms * (0.5 + steps * LONG_SHARE))

    def compute_ms(self, start: int, end: int) -> tuple[float, float]:
        """The time for these tokens, and the delay that they inflict on all the streams."""
        worker, cost, left = self._worker, self._worker.cost, self.load.output_tokens
        if not self.step_ms or start >= end:
            return cost.prompt_ms(start, end, worker.chunk_tokens), 0
        # Chunks stay small only for as long as streams last.
        steps = min(math.ceil((end - start) / self._mixed_tokens), int(left))
        middle = min(end, start + steps * self._mixed_tokens)
        pairs = (middle * middle - start * start) / 2 / steps
        step_ms = cost.predict_ms(self._streams, self._context, (middle - start) / steps, pairs)
        inflicted_ms = max(step_ms - self.step_ms, 0) * min(steps * self._streams, left)
        return steps * step_ms + cost.prompt_ms(middle, end, worker.chunk_tokens), inflicted_ms

    def pin_ms(self) -> float:
        """The time until a peer can read its blocks. A reload begins and ends between steps."""
        if self.blocks == self._on_device:
            return 0
        return self.reload_ms + 1.5 * max(min(self.load.backlog_ms, self._mixed_ms()), self.step_ms)

    def generating(self) -> _Decoding:
        if self._generating:
            return self._generating
        worker, load, features = self._worker, self.load, self._features
        steps, context = (
            features.output_tokens - 1,
            features.prompt_tokens + features.output_tokens // 2,
        )
        # A prefix takes room once, even while the stream that brings it here still waits for it.
        last, known = features.known.get(worker.kv_key, KnownPrefix())
        shared = max(self._on_device, known if last in worker.account.prefixes else 0)
        blocks = worker.layout.stream_blocks(features.prompt_tokens + steps)
        blocks -= worker.layout.shared_blocks(shared)
        streams, their_context, their_step_ms = self._later
        running = min(streams + features.answers, worker.max_streams)
        step_ms = worker.cost.predict_ms(running, their_context + features.answers * context)
        tpot_ms = self._tpot_ms(step_ms)
        slowed_ms = max(step_ms - their_step_ms, 0) * min(steps * streams, load.output_tokens)
        cost_ms = features.answers * steps * tpot_ms + slowed_ms + self._eviction_ms(blocks)
        stream = WorkerLoad(1, context, steps, blocks)
        room_ms = self._room_ms(blocks, tpot_ms)
        if load.late_streams:  # short answers to long prompts take turns, and few run together
            lifetime_ms = load.output_tokens / load.streams * step_ms
            apart = self._work_ms / (self._work_ms + lifetime_ms)
            beside, their_context, _ = self._batch(
                load.streams - apart * load.late_streams,
                load.context_tokens - apart * load.late_context_tokens,
            )
            running = min(beside + features.answers, worker.max_streams)
            step_ms = worker.cost.predict_ms(running, their_context + features.answers * context)
            tpot_ms = self._tpot_ms(step_ms)
        self._generating = _Decoding(stream, room_ms, tpot_ms, cost_ms)
        return self._generating

    def _tpot_ms(self, step_ms: float) -> float:
        share = min(self.load.prompt_share, 1)  # of the time, so of few steps, if those are long
        return 1 / ((1 - share) / step_ms + share / max(self._mixed_ms(), step_ms))

    def _batch(self, streams: float, context_tokens: float) -> tuple[int, float, float]:
        """The streams that have running slots, their context, and their step's time, if any."""
        running = min(round(streams), self._worker.max_streams)
        context = context_tokens * running / max(streams, 1)
        decodes = running and self.load.output_tokens >= 1
        return running, context, self._worker.cost.predict_ms(running, context) if decodes else 0.0

    def _mixed_ms(self) -> float:
        """A step with as much of a prompt as streams ever wait for."""
        return self._worker.cost.predict_ms(self._streams, self._context, self._mixed_tokens)

    def _room_ms(self, blocks: int, tpot_ms: float) -> float:
        """Until enough streams have ended, if the running slots or the pool are full."""
        worker, load = self._worker, self.load
        ahead = worker.account.streams_ahead(self._features.tenancy)
        most_streams = worker.max_streams
        if self._features.tenancy.name != DEFAULT_TENANT:
            most_streams = open_slots(worker.max_num_seqs, worker.chunk_tokens)
        slots = (ahead * load.streams + 1) / most_streams
        pool = (ahead * max(worker.used_blocks, load.blocks) + blocks) / max(worker.total_blocks, 1)
        if not load.streams or (max(slots, pool) <= 1 and self._finds_slot(most_streams)):
            return 0
        lifetime_ms = (1 + load.output_tokens / load.streams) * tpot_ms
        return lifetime_ms * max(slots - 1, pool - 1, 0.5 / load.streams)

    def _finds_slot(self, open_streams: int) -> bool:
        """Whether it runs at once. Beside a flood, its tenant is taken to hold kept slots."""
        beyond = round(self.load.streams) - open_streams
        own = round(self._worker.account.streams_of(self._features.tenancy))
        if beyond < 0 or not own or self._features.output_tokens <= 1:
            return True
        held = min(own, beyond)
        return may_take_kept_slot(held, self._worker.max_streams - open_streams - held)

    def _eviction_ms(self, blocks: int) -> float:
        """What it will take to get back the cached blocks that these push out."""
        worker = self._worker
        evicted, reused = max(blocks - worker.free_blocks, 0), max(blocks - worker.spare_blocks, 0)
        block_ms = min([self.block_ms, *worker.reload_block_ms.values()])
        return block_ms * (reused + _FIRST_REUSE_ODDS * (evicted - reused))
