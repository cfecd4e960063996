"""Decides how many tokens to draft: as many as give the step the most tokens a millisecond."""

from collections import Counter
from collections.abc import Mapping
from operator import itemgetter
from typing import Protocol

from splitserve.core.costs import StepCost
from splitserve.engine.batch import SPARE_SAMPLES
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Sequence
from splitserve.engine.step import SchedulerOutput

_MIN_GAIN = 1.05  # the estimates are no better than this
_IDLE_LOOKS = 4  # sequences asked for their odds in a step, on average, while nothing is drafted


class Drafter(Protocol):
    """A source of guesses. A wrong one only costs time. It belongs to the engine's thread."""

    def follow(self, launched: SchedulerOutput) -> None:
        """The target's last step, which may be in flight, before its next is launched."""

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        """The odds that the first draft is kept, that the first two are, and so on."""

    def cost_ms(self, sequences: int) -> float:
        """Of drafting one more token for each of that many sequences."""

    def draft(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Up to that many tokens for each. Their blocks have room for them."""

    def learn(self, sequence: Sequence, drafted: int, kept: int) -> None: ...

    def close(self) -> None: ...


class Speculator:
    def __init__(
        self, scheduler: Scheduler, drafter: Drafter, cost: StepCost, max_drafts: int
    ) -> None:
        self.drafter = drafter
        self.drafted_tokens = 0
        self.kept_counts = [0] * (max_drafts + 1)  # checks that kept 0, 1, ... drafts
        self._scheduler = scheduler
        self._cost = cost
        self._max_drafts = max_drafts
        self._resting_steps = 0
        self._launched: SchedulerOutput | None = None

    def follow(self, scheduled: SchedulerOutput) -> None:
        """Before each launch, while the runner still has the hidden states of the one before."""
        if self._launched:
            self.drafter.follow(self._launched)
        self._launched = scheduled

    def add_drafts(self, scheduled: SchedulerOutput) -> None:
        """To the only step in flight. No other may be scheduled until it has run."""
        counts = {}
        for sequence, wanted in self._choose(scheduled).items():
            # Nobody is preempted for a guess, so it may have room for fewer.
            self._scheduler.cache.grow(sequence, sequence.computed + wanted)
            if count := min(wanted, sequence.capacity - sequence.computed):
                counts[sequence] = count
        if not counts:
            return
        for sequence, drafts in self.drafter.draft(counts).items():
            if count := self._scheduler.cache.add_drafts(scheduled, sequence, len(drafts)):
                scheduled.drafts[sequence] = drafts[:count]
        for index, (sequence, start, end, samples) in enumerate(scheduled.chunks):
            count = len(scheduled.drafts.get(sequence, ()))
            scheduled.chunks[index] = sequence, start, end + count, samples + count

    def is_active(self, scheduled: SchedulerOutput) -> bool:
        """Whether this step has drafts, or the next is likely to."""
        return bool(scheduled.drafts or self._choose(scheduled))

    def learn(self, scheduled: SchedulerOutput) -> None:
        for sequence, kept in scheduled.kept.items():
            drafted = len(scheduled.drafts[sequence])
            self.drafted_tokens += drafted
            self.kept_counts[kept] += 1
            self.drafter.learn(sequence, drafted, kept)

    def _choose(self, scheduled: SchedulerOutput) -> Counter[Sequence]:
        self._resting_steps -= 1
        # Beside a prompt, a step has no idle arithmetic to give.
        if self._resting_steps > 0 or not _only_decodes(scheduled):
            return Counter()
        options: list[tuple[float, int, Sequence]] = []
        for sequence, _, end, _ in scheduled.chunks:
            assert sequence.params
            if not sequence.takes_drafts:
                continue
            left = sequence.prompt_tokens + sequence.params.max_tokens - end - 1
            chances = self.drafter.chances(sequence, min(self._max_drafts, left))
            options += [(chance, depth, sequence) for depth, chance in enumerate(chances)]
        options.sort(key=itemgetter(0), reverse=True)  # stable, so a sequence's stay in order

        streams, attended = len(scheduled.chunks), scheduled.work().attended_tokens
        room = min(SPARE_SAMPLES, self._scheduler.limits.max_num_batched_tokens - streams)
        best, best_rate = 0, _MIN_GAIN * streams / self._cost.predict_ms(streams, attended)
        expected, drafting_ms = float(streams), 0.0
        widths = [0] * self._max_drafts  # the sequences that draft at each depth
        for count, (chance, depth, sequence) in enumerate(options[: max(room, 0)], 1):
            expected += chance
            attended += sequence.computed / 2
            drafting_ms -= self.drafter.cost_ms(widths[depth]) if widths[depth] else 0
            widths[depth] += 1
            drafting_ms += self.drafter.cost_ms(widths[depth])
            rate = expected / (self._cost.predict_ms(streams + count, attended) + drafting_ms)
            if rate > best_rate:
                best, best_rate = count, rate
        self._resting_steps = 0 if best else streams // _IDLE_LOOKS
        return Counter(sequence for *_, sequence in options[:best])


def _only_decodes(scheduled: SchedulerOutput) -> bool:
    return all(
        end - start == samples and sequence.params and start >= sequence.prompt_tokens - 1
        for sequence, start, end, samples in scheduled.chunks
    )
