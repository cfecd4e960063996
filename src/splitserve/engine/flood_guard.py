"""Keeps one tenant's flood from delaying the first token of another's chat.

A chat waits for the step under way, and then for its own. So while both tenants are here, the
flood's work is cut into short steps, and a chat's prompt has a step without it.
"""

import math
from collections import defaultdict
from itertools import islice
from operator import attrgetter

from splitserve.core.costs import StepCost
from splitserve.core.overtaking import FLOOD_MEMORY_MS, FLOOD_WAIT_MS, is_short_prompt
from splitserve.core.tenancy import Tenancy
from splitserve.engine.fair_queue import PRESENCE_MS
from splitserve.engine.sequence import Sequence
from splitserve.engine.step import SchedulerOutput

_CHAT_STEP_SHARE = 0.4  # of the step that computes a chat's prompt: the aim for the flood's steps
_LEAST_STEP = 1.15  # of a step of one token. Below that, a cut saves the chat next to nothing.
_LEAST_THROUGHPUT = 0.75  # of what uncut steps give. It comes before the aim.
_CUT = 0.85


class FloodGuard:
    """A tenant floods if two of its prompts have waited long. It chats if it sends short ones."""

    def __init__(self, cost: StepCost) -> None:
        self._cost = cost
        self._arrived: dict[Sequence, None] = {}
        self._unstarted = defaultdict[Tenancy, dict[Sequence, float]](dict)  # and since when
        self._flood_until_ms: dict[Tenancy, float] = {}
        self._chats: dict[Tenancy, tuple[int, float]] = {}  # the latest one's tokens, and its time
        self._floods: set[Tenancy] = set()  # that give way in this step
        self._chat_tokens = 0
        self._had_own_step = False
        self._turn = 0  # of the flood's streams

    def add(self, sequence: Sequence) -> None:
        self._arrived[sequence] = None

    def forget(self, sequence: Sequence) -> None:
        self._arrived.pop(sequence, None)
        if since_ms := self._unstarted.get(sequence.tenancy):
            since_ms.pop(sequence, None)

    def watch(self, prompts: list[Sequence], chunk_tokens: int, now_ms: float) -> bool:
        """Once a step, with the prompts that have slots. Says whether a flood must give way."""
        self._find_floods(now_ms)
        if not self._flood_until_ms:
            return False
        for sequence in prompts:
            cached = 0 if sequence.wants_fill else min(sequence.cached_tokens, sequence.computed)
            tokens = sequence.prompt_tokens - cached
            if tokens > 1 and is_short_prompt(tokens, chunk_tokens):
                self._chats[sequence.tenancy] = tokens, now_ms
        self._chats = {
            tenancy: (tokens, then_ms)
            for tenancy, (tokens, then_ms) in self._chats.items()
            if now_ms - then_ms < PRESENCE_MS and tenancy not in self._flood_until_ms
        }
        weight = max((tenancy.weight for tenancy in self._chats), default=0)
        self._floods = {tenancy for tenancy in self._flood_until_ms if tenancy.weight <= weight}
        self._chat_tokens = min((tokens for tokens, _ in self._chats.values()), default=0)
        return bool(self._floods)

    def chats_to_run_alone(
        self, prompts: list[Sequence], running: list[Sequence]
    ) -> list[Sequence]:
        """Those whose turn comes before the flood's. Two such steps never follow each other."""
        first_flood = next((i for i, s in enumerate(running) if s.tenancy in self._floods), 0)
        ahead = set() if self._had_own_step else set(running[:first_flood])
        chats = [
            s for s in prompts if s in ahead and s.is_short_prompt and s.tenancy in self._chats
        ]
        self._had_own_step = bool(chats)
        return chats

    def share(self, streams: SchedulerOutput, prompt_tokens: int, prompt_start: int) -> float:
        """How much of the flood's streams, and of so many prompt tokens, one step should take."""
        cost = self._cost
        contexts = [end for s, _, end, _ in streams.chunks if s.tenancy in self._floods]
        flood_context = sum(contexts)
        others = len(streams.chunks) - len(contexts)
        other_context = sum(end for _, _, end, _ in streams.chunks) - flood_context

        def step_ms(share: float) -> float:
            tokens = share * prompt_tokens
            return cost.predict_ms(
                others + math.ceil(share * len(contexts)),
                other_context + share * flood_context,
                tokens,
                tokens * (prompt_start + tokens / 2),
            )

        chat_ms = cost.predict_ms(0, 0, self._chat_tokens)
        aim_ms = max(_CHAT_STEP_SHARE * chat_ms, _LEAST_STEP * cost.predict_ms(1, 0))
        share, whole_ms = 1.0, step_ms(1)
        while step_ms(share) > aim_ms:
            if _CUT * share * whole_ms < _LEAST_THROUGHPUT * step_ms(_CUT * share):
                break
            share *= _CUT
        return share

    def thin(self, scheduled: SchedulerOutput, streams: int, share: float) -> None:
        """Of the flood's streams, among the first chunks, it leaves that share. They take turns."""
        own = [s for s, *_ in scheduled.chunks[:streams] if s.tenancy in self._floods]
        if not own:
            return
        own.sort(key=attrgetter("arrival"))
        first, count = self._turn % len(own), math.ceil(share * len(own))
        self._turn = first + count
        resting = set((own[first:] + own[:first])[count:])
        scheduled.chunks = [chunk for chunk in scheduled.chunks if chunk[0] not in resting]

    def _find_floods(self, now_ms: float) -> None:
        for sequence in self._arrived:
            self._unstarted[sequence.tenancy][sequence] = now_ms
        self._arrived.clear()
        for tenancy, since_ms in list(self._unstarted.items()):
            while started := [s for s in islice(since_ms, 2) if s.computed >= s.prompt_tokens]:
                del since_ms[started[0]]
            if not since_ms:
                del self._unstarted[tenancy]
            elif now_ms - next(islice(since_ms.values(), 1, None), now_ms) > FLOOD_WAIT_MS:
                self._flood_until_ms[tenancy] = now_ms + FLOOD_MEMORY_MS
        if self._flood_until_ms:
            self._flood_until_ms = {t: ms for t, ms in self._flood_until_ms.items() if ms > now_ms}
