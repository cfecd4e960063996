"""Drafts with a smaller model, which draws with the target's own noise."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from splitserve.core.costs import StepCost
from splitserve.engine.batch import NO_BLOCK, HeadInputs
from splitserve.engine.batch_builder import build_batch
from splitserve.engine.processors import Row
from splitserve.engine.runner import Runner, RunnerOptions, StepResult
from splitserve.engine.sampling_builder import build_sampling
from splitserve.engine.sequence import Sequence, State
from splitserve.engine.speculation.odds import Odds
from splitserve.engine.step import Chunk, SchedulerOutput

_HORIZON_TOKENS = 256  # max_tokens is often far above what is produced


@dataclass(slots=True)
class _TargetEdits:
    """Gives the draft model the penalties and masks that the target will have in its place."""

    target: Sequence
    known: int  # the draft model's tokens that are not drafts

    def edit(self, tokens: list[int], drafts: list[int], rows: list[Row]) -> None:
        drafts = tokens[self.known :]
        for processor in self.target.processors:
            processor.edit(
                self.target.tokens, drafts, [*(Row(wanted=False) for _ in drafts), rows[0]]
            )


class ModelDrafter:
    """Its pool has the target's block ids. Its KV catches up only when drafts are wanted.

    If the target frees blocks that leave a window, the draft model must have that window too.
    """

    _shift = 0  # its token at a position is the target's so many positions on
    _catch_up_share = 0.25  # of what drafting the rest of the answer would cost

    def __init__(
        self,
        runner: Runner,
        options: RunnerOptions,
        cost: StepCost,
        vocab_sizes: tuple[int, int],
        catch_up_tokens: int,
    ) -> None:
        self._runner = runner
        self._options = options
        self._cost = cost
        self._last_id = min(vocab_sizes) - 1  # one family's sizes may be padded differently
        self._takes_edits = min(vocab_sizes) == max(vocab_sizes)  # or they could overrun its logits
        self._catch_up_tokens = catch_up_tokens
        # Each sequence as the draft model has it: `computed` counts the draft model's own KV.
        self._shadows: WeakKeyDictionary[Sequence, Sequence] = WeakKeyDictionary()
        self._contents: dict[int, bytes] = {}  # the hash of what a block of this pool holds
        self._odds = Odds()

    def follow(self, launched: SchedulerOutput) -> None:
        """It needs only the tokens."""

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        assert sequence.params
        shadow, length = self._shadow(sequence), len(sequence.tokens)
        left = min(sequence.prompt_tokens + sequence.params.max_tokens - length, _HORIZON_TOKENS)
        catch_up_ms = self.cost_ms(len(shadow.tokens) - shadow.computed) - self.cost_ms(1)
        if catch_up_ms > self._catch_up_share * left * self.cost_ms(1):
            most = 0
        return self._odds.chances(sequence, min(most, self._options.max_model_len - length))

    def cost_ms(self, sequences: int) -> float:
        return self._cost.predict_ms(sequences, 0)

    def draft(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        shadows = {sequence: self._shadow(sequence) for sequence in counts}
        known = {shadow: len(shadow.tokens) for shadow in shadows.values()}
        spare = min(self._catch_up_tokens, self._options.max_num_batched_tokens - len(counts))
        chunks: list[Chunk] = []
        for sequence, shadow in shadows.items():
            if sequence.processors and self._takes_edits:
                shadow.processors.append(_TargetEdits(sequence, known[shadow]))
            start = shadow.computed
            end = min(self._catch_up_end(shadow), start + 1 + spare)
            spare -= end - start - 1
            chunks.append((shadow, start, end, end == known[shadow]))
        targets, before = list(counts), None
        while chunks:
            self._draw(chunks, targets, before)
            targets = [
                s for s in targets if 0 < len(shadows[s].tokens) - known[shadows[s]] < counts[s]
            ]
            going_on = (shadows[target] for target in targets)
            before, chunks = chunks, [(s, s.computed, s.computed + 1, 1) for s in going_on]

        drafts = {}
        for sequence, shadow in shadows.items():
            length = known[shadow]
            if len(shadow.tokens) > length:
                drafts[sequence] = shadow.tokens[length:]
            del shadow.tokens[length:]
            shadow.processors.clear()  # they would keep the sequence alive
            shadow.computed = min(shadow.computed, length)
            self._note_contents(sequence, shadow)
        return drafts

    def learn(self, sequence: Sequence, drafted: int, kept: int) -> None:
        self._shadows[sequence].computed += min(kept, drafted - 1)  # the last was never read
        self._odds.learn(sequence, drafted, kept)

    def close(self) -> None:
        self._runner.close()

    def _shadow(self, sequence: Sequence) -> Sequence:
        shadow = self._shadows.get(sequence)
        if shadow is None or shadow.blocks is not sequence.blocks:  # or it was preempted
            assert sequence.params
            params = sequence.params.without_scores()
            shadow = Sequence([], sequence.prompt_tokens, params, blocks=sequence.blocks)
            shadow.state = State.RUNNING
            shadow.committed = self._blocks_held(sequence)
            shadow.computed = shadow.committed * self._options.block_size
            self._shadows[sequence] = shadow
        if sequence.blocks and sequence.blocks[0] == NO_BLOCK:  # it cannot catch up on those
            gone = sequence.blocks.count(NO_BLOCK)
            shadow.computed = max(shadow.computed, gone * self._options.block_size)
            shadow.committed = max(shadow.committed, gone)
        fresh = sequence.tokens[len(shadow.tokens) + self._shift :]
        shadow.tokens += [min(token, self._last_id) for token in fresh]
        return shadow

    def _blocks_held(self, sequence: Sequence) -> int:
        """The leading blocks that were caught up for another sequence with this prefix."""
        last = max(len(sequence.tokens) - 1 - self._shift, 0)  # which must be computed
        usable = sequence.blocks[: last // self._options.block_size]
        for index, (block, content) in enumerate(zip(usable, sequence.hashes, strict=False)):
            if block != NO_BLOCK and self._contents.get(block) != content:
                return index
        return min(len(usable), len(sequence.hashes))

    def _note_contents(self, sequence: Sequence, shadow: Sequence) -> None:
        complete = min(shadow.computed // self._options.block_size, len(sequence.hashes))
        for index in range(shadow.committed, complete):
            self._contents[sequence.blocks[index]] = sequence.hashes[index]
        shadow.committed = complete

    def _catch_up_end(self, shadow: Sequence) -> int:
        return len(shadow.tokens)

    def _inputs(
        self, chunks: list[Chunk], targets: list[Sequence], before: list[Chunk] | None
    ) -> HeadInputs | None:
        """`targets` are the chunks' real sequences. `before` is the step that drew their tokens."""
        return None

    def _draw(
        self, chunks: list[Chunk], targets: list[Sequence], before: list[Chunk] | None
    ) -> None:
        """One step of the draft model, which adds a token to each sequence that has caught up."""
        began_s = time.monotonic()
        samples = self._launch(chunks, targets, before)().samples
        drawn = [shadow for shadow, *_, sampled in chunks if sampled]
        for shadow, token in zip(drawn, samples, strict=True):
            shadow.tokens.append(min(token, self._last_id))
        # In the terms that `cost_ms` asks in, so the time for the context is part of the line.
        took_ms = (time.monotonic() - began_s) * 1e3
        tokens = sum(end - start for _, start, end, _ in chunks)
        self._cost.observe(took_ms=took_ms, tokens=tokens, attended_tokens=0)

    def _launch(
        self, chunks: list[Chunk], targets: list[Sequence], before: list[Chunk] | None
    ) -> Callable[[], StepResult]:
        size = self._options.block_size
        scheduled = SchedulerOutput(chunks)
        batch = build_batch(scheduled, size)
        batch.block_tables.clip(0, out=batch.block_tables)  # the wrong keys only spoil a guess
        self._runner.launch(replace(batch, head_inputs=self._inputs(chunks, targets, before)))
        wait = self._runner.sample(build_sampling(scheduled, batch, lambda _: None, self._shift))
        for block in set((batch.slots // size).tolist()):
            self._contents.pop(block, None)
        for shadow, _, end, _ in chunks:
            shadow.computed = end
        return wait
