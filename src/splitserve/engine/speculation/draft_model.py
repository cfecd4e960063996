"""Drafts with a smaller model, which draws with the target's own noise."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from splitserve.core.costs import StepCost
from splitserve.engine.batch import NO_BLOCK
from splitserve.engine.batch_builder import build_batch
from splitserve.engine.processors import Row
from splitserve.engine.runner import Runner, RunnerOptions
from splitserve.engine.sampling_builder import build_sampling
from splitserve.engine.sequence import Sequence, State
from splitserve.engine.step import Chunk, SchedulerOutput

_HOPEFUL_ODDS = 0.8  # what is assumed until drafts have been checked, and again long after
_FORGETTING = 0.002  # for each look at the odds
_SEQUENCE_RATE, _OVERALL_RATE = 0.08, 0.02  # of learning, for each draft checked
_HORIZON_TOKENS = 256  # max_tokens is often far above what is produced
_CATCH_UP_SHARE = 0.25  # of what drafting the rest of the answer would cost


@dataclass(slots=True)
class _Shadow:
    sequence: Sequence  # as the draft model has it; `computed` counts its own KV
    odds: float  # that a draft is kept


@dataclass(slots=True)
class _TargetEdits:
    """Gives the draft model the penalties and masks that the target will have in its place."""

    target: Sequence

    def edit(self, tokens: list[int], drafts: list[int], rows: list[Row]) -> None:
        drafts = tokens[len(self.target.tokens) :]
        for processor in self.target.processors:
            processor.edit(
                self.target.tokens, drafts, [*(Row(wanted=False) for _ in drafts), rows[0]]
            )


class ModelDrafter:
    """Its pool has the target's block ids. Its KV catches up only when drafts are wanted.

    If the target frees blocks that leave a window, the draft model must have that window too.
    """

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
        self._shadows: WeakKeyDictionary[Sequence, _Shadow] = WeakKeyDictionary()
        self._contents: dict[int, bytes] = {}  # the hash of what a block of this pool holds
        self._odds = _HOPEFUL_ODDS

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        assert sequence.params
        shadow, length = self._shadow(sequence), len(sequence.tokens)
        shadow.odds += _FORGETTING * (_HOPEFUL_ODDS - shadow.odds)
        self._odds += _FORGETTING * (_HOPEFUL_ODDS - self._odds)
        left = min(sequence.prompt_tokens + sequence.params.max_tokens - length, _HORIZON_TOKENS)
        catch_up_ms = self.cost_ms(length - shadow.sequence.computed) - self.cost_ms(1)
        if catch_up_ms > _CATCH_UP_SHARE * left * self.cost_ms(1):
            return []
        most = min(most, self._options.max_model_len - length)
        return [shadow.odds**depth for depth in range(1, most + 1)]

    def cost_ms(self, sequences: int) -> float:
        return self._cost.predict_ms(sequences, 0)

    def draft(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        shadows = {sequence: self._shadow(sequence).sequence for sequence in counts}
        spare = min(self._catch_up_tokens, self._options.max_num_batched_tokens - len(counts))
        wanted = {shadows[s]: len(s.tokens) + count for s, count in counts.items()}
        chunks: list[Chunk] = []
        for sequence, shadow in shadows.items():
            if sequence.processors and self._takes_edits:
                shadow.processors.append(_TargetEdits(sequence))
            start = shadow.computed
            end = min(len(shadow.tokens), start + 1 + spare)
            spare -= end - start - 1
            chunks.append((shadow, start, end, end == len(shadow.tokens)))
        while chunks:
            drawn = self._run(chunks)
            chunks = [
                (s, s.computed, s.computed + 1, 1) for s in drawn if len(s.tokens) < wanted[s]
            ]

        drafts = {}
        for sequence, shadow in shadows.items():
            length = len(sequence.tokens)
            if len(shadow.tokens) > length:
                drafts[sequence] = shadow.tokens[length:]
            del shadow.tokens[length:]
            shadow.processors.clear()  # they would keep the sequence alive
            shadow.computed = min(shadow.computed, length)
            self._note_contents(sequence, shadow)
        return drafts

    def learn(self, sequence: Sequence, drafted: int, kept: int) -> None:
        shadow = self._shadows[sequence]
        shadow.sequence.computed += min(kept, drafted - 1)  # the last draft was never read
        for index in range(min(kept + 1, drafted)):
            shadow.odds += _SEQUENCE_RATE * ((index < kept) - shadow.odds)
            self._odds += _OVERALL_RATE * ((index < kept) - self._odds)

    def close(self) -> None:
        self._runner.close()

    def _shadow(self, sequence: Sequence) -> _Shadow:
        shadow = self._shadows.get(sequence)
        if shadow is None or shadow.sequence.blocks is not sequence.blocks:  # or it was preempted
            assert sequence.params
            params = sequence.params.without_scores()
            copy = Sequence([], sequence.prompt_tokens, params, blocks=sequence.blocks)
            copy.state = State.RUNNING
            copy.committed = self._blocks_held(sequence)
            copy.computed = copy.committed * self._options.block_size
            shadow = self._shadows[sequence] = _Shadow(copy, self._odds)
        if sequence.blocks and sequence.blocks[0] == NO_BLOCK:  # it cannot catch up on those
            gone = sequence.blocks.count(NO_BLOCK)
            copy = shadow.sequence
            copy.computed = max(copy.computed, gone * self._options.block_size)
            copy.committed = max(copy.committed, gone)
        tokens = shadow.sequence.tokens
        tokens += [min(token, self._last_id) for token in sequence.tokens[len(tokens) :]]
        return shadow

    def _blocks_held(self, sequence: Sequence) -> int:
        """The leading blocks that were caught up for another sequence with this prefix."""
        usable = sequence.blocks[: (len(sequence.tokens) - 1) // self._options.block_size]
        for index, (block, content) in enumerate(zip(usable, sequence.hashes, strict=False)):
            if block != NO_BLOCK and self._contents.get(block) != content:
                return index
        return min(len(usable), len(sequence.hashes))

    def _note_contents(self, sequence: Sequence, shadow: Sequence) -> None:
        complete = min(shadow.computed // self._options.block_size, len(sequence.hashes))
        for index in range(shadow.committed, complete):
            self._contents[sequence.blocks[index]] = sequence.hashes[index]
        shadow.committed = complete

    def _run(self, chunks: list[Chunk]) -> list[Sequence]:
        """One step of the draft model. Returns the sequences that drew a token."""
        began_s = time.monotonic()
        size = self._options.block_size
        scheduled = SchedulerOutput(chunks)
        batch = build_batch(scheduled, size)
        batch.block_tables.clip(0, out=batch.block_tables)  # the wrong keys only spoil a guess
        self._runner.launch(batch)
        wait = self._runner.sample(build_sampling(scheduled, batch, lambda _: None))
        samples = wait().samples
        for block in set((batch.slots // size).tolist()):
            self._contents.pop(block, None)
        for shadow, _, end, _ in chunks:
            shadow.computed = end
        drawn = [shadow for shadow, *_, sampled in chunks if sampled]
        for shadow, token in zip(drawn, samples, strict=True):
            shadow.tokens.append(min(token, self._last_id))
        # In the terms that `cost_ms` asks in, so the time for the context is part of the line.
        took_ms = (time.monotonic() - began_s) * 1e3
        self._cost.observe(took_ms=took_ms, tokens=len(batch.token_ids), attended_tokens=0)
        return drawn
