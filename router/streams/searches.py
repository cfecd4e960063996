"""The two ways to get a prompt's `n` answers. Each computes and transfers the prompt once."""

import asyncio
from typing import Protocol

from splitserve.core.tasks import TimeSlice
from splitserve.router.admission.request import Subrequest
from splitserve.router.routing.dispatch import Assigner
from splitserve.router.streams.answer import Answer
from splitserve.router.streams.beams import Beam, Beams
from splitserve.router.streams.generation import Generation
from splitserve.text.tokenizer import Tokenizer
from splitserve.v1.score_pb2 import Score


class Search(Protocol):
    answers: list[Answer]

    @property
    def first(self) -> Generation:
        """It computes the prompt."""

    @property
    def last(self) -> Generation:
        """It names the worker that finished, and those lost on the way."""

    @property
    def is_steady(self) -> bool:
        """It has nothing to start, resume or move. Most of its tokens find it so."""

    async def advance(self, assigner: Assigner) -> None:
        """Start or resume whatever can be, after any change."""

    def close(self) -> None: ...


def search_of(request: Subrequest, changed: asyncio.Event, tokenizer: Tokenizer) -> Search:
    kind = BeamSearch if request.sampling.use_beam_search else Draws
    return kind(request, changed, tokenizer)


class Draws:
    """Answers that are sampled apart from each other."""

    def __init__(self, request: Subrequest, changed: asyncio.Event, tokenizer: Tokenizer) -> None:
        self.answers = [Answer(request, changed, i, tokenizer) for i in range(request.sampling.n)]
        self.first = self.last = self.answers[0]
        self.first.parks = len(self.answers) > 1

    @property
    def is_steady(self) -> bool:
        return len(self.answers) == 1 and self.first.runs_in_place

    async def advance(self, assigner: Assigner) -> None:
        turn = TimeSlice()
        # After the first one's first token, the prompt's blocks are there to share.
        for answer in self.answers if self.first.token_ids else self.answers[:1]:
            if not answer.is_far_ahead:
                await answer.keep_running(assigner, None if answer is self.first else self.first)
            await turn.pass_if_over()
        if self.first.parks and self.first.finish_reason and all(a.token_ids for a in self.answers):
            self.first.close()

    def close(self) -> None:
        for answer in self.answers:
            answer.close()


class BeamSearch:
    """Each round asks for one token after each beam, so a worker holds no state of the search.

    A beam inherits its parent's blocks. The answers get their tokens when the search has ended.
    """

    is_steady = False

    def __init__(self, request: Subrequest, changed: asyncio.Event, tokenizer: Tokenizer) -> None:
        sampling = request.sampling
        self.answers = [Answer(request, changed, i, tokenizer) for i in range(sampling.n)]
        self._request, self._changed = request, changed
        self._beams = Beams(
            width=sampling.n,
            stop_token_ids=request.stop_token_ids,
            min_tokens=sampling.min_tokens,
            max_tokens=max(request.max_tokens, 1),
            length_penalty=sampling.length_penalty,
        )
        self.first = self.last = self._step_after(Beam())
        self._round = [self.first]
        self._parents: list[Generation] = []
        self._scores: list[list[Score]] = []  # of each round, if the client wants logprobs

    async def advance(self, assigner: Assigner) -> None:
        turn = TimeSlice()
        if self._round and all(step.finish_reason for step in self._round):
            await self._next_round(turn)
        for step, beam in zip(self._round, self._beams.live, strict=True):
            parent = self._parents[beam.lineage[-1]] if beam.lineage else None
            await step.keep_running(assigner, parent)
            await turn.pass_if_over()

    def close(self) -> None:
        for step in self._parents + self._round:
            step.close()

    async def _next_round(self, turn: TimeSlice) -> None:
        scores = [step.scores[0] for step in self._round]
        self._beams.extend([zip(s.top_ids, s.top_logprobs, strict=True) for s in scores])
        if self._request.sampling.logprobs:
            self._scores.append(scores)
        notes = (note for step in (self.last, *self._round) for note in step.notes)
        self._round[0].notes = list(dict.fromkeys(notes))
        self.last = self._round[0]
        for step in self._parents:
            step.close()
        self._parents = self._round
        self._round = [self._step_after(beam) for beam in self._beams.live]
        if not self._round:
            self.close()
            for answer, beam in zip(self.answers, self._beams.finished, strict=True):
                await self._fill(answer, beam, turn)
            self._changed.set()

    def _step_after(self, beam: Beam) -> Generation:
        step = Generation(self._request, self._changed)
        step.token_ids, step.max_tokens = list(beam.token_ids), len(beam.token_ids) + 1
        step.parks = True
        return step

    async def _fill(self, answer: Answer, beam: Beam, turn: TimeSlice) -> None:
        for scores, index, token in zip(self._scores, beam.lineage, beam.token_ids, strict=False):
            score = scores[index]
            logprob = score.top_logprobs[list(score.top_ids).index(token)]
            answer.on_score(
                Score(logprob=logprob, top_ids=score.top_ids, top_logprobs=score.top_logprobs)
            )
            await turn.pass_if_over()
        for token in beam.token_ids:
            answer.on_tokens([token])
            await turn.pass_if_over()
