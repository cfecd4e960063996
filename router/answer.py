"""A generation as its client sees it: chunks of text, logprobs and tool calls."""

import asyncio

from splitserve.outputs import Chunk, Logprob
from splitserve.router.detokenizer import Detokenizer
from splitserve.router.generation import Generation
from splitserve.router.markup_reader import MarkupReader
from splitserve.router.tokenizer import Tokenizer
from splitserve.router.validation import ValidRequest
from splitserve.v1.score_pb2 import Score

_SCORED_TOKENS = 128  # in one chunk: more would hold up other streams, and outgrow a gRPC message
_UNREAD_TOKENS = 1024  # an answer so far ahead of its client stops, and resumes when that reads
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Answer(Generation):
    def __init__(
        self, request: ValidRequest, changed: asyncio.Event, choice: int, tokenizer: Tokenizer
    ) -> None:
        super().__init__(request, changed, choice)
        self._tokenizer = tokenizer
        markers = tokenizer.markers if request.markup else {}
        self._text = Detokenizer(
            tokenizer.backend, request.prompt_ids, request.sampling.stop, markers
        )
        self._reader = MarkupReader(request.markup) if request.markup else None
        self._unsent_text = ""
        self._sent_tokens = 0
        self._echoed_tokens = 0 if request.echo is not None else len(request.prompt_ids)

    @property
    def is_far_ahead(self) -> bool:
        return len(self.token_ids) - self._sent_tokens >= _UNREAD_TOKENS

    def on_token(self, token_id: int) -> None:
        super().on_token(token_id)
        text = self._text
        if self.finish_reason != "stop":
            may_stop = len(self.token_ids) >= self.request.sampling.min_tokens
            self._unsent_text += text.push(token_id, may_stop)
        if self.finish_reason or text.stopped:
            self._unsent_text += text.flush()
            if text.stopped:
                self.finish_reason = "stop"
                self.close()
        elif self.running and self.is_far_ahead:
            self.stop()
            del self.scores[len(self.token_ids) :]  # a message's scores come before its tokens

    def take_chunk(self, first: Generation) -> Chunk | None:
        """`first` is the generation that computed the prompt. The caller sets the index."""
        request, start, end = self.request, self._sent_tokens, len(self.token_ids)
        if start == end:
            return None
        if self._echoed_tokens < len(request.prompt_ids):
            self._more_soon()
            return self._echo(first)
        if not request.max_tokens:  # its one token was drawn only because a job has to end in one
            self._sent_tokens = end
            return Chunk(text="", token_ids=[], finish_reason="length")
        chunk = Chunk(text=self._unsent_text, token_ids=[], finish_reason=self.finish_reason)
        if request.sampling.logprobs:
            if end > start + _SCORED_TOKENS:
                end, chunk.finish_reason = start + _SCORED_TOKENS, None
                self._more_soon()
            chunk.logprobs = [
                self._logprob(self.token_ids[i], self.scores[i]) for i in range(start, end)
            ]
        chunk.token_ids, self._unsent_text, self._sent_tokens = self.token_ids[start:end], "", end
        if not (self.running or self.finish_reason):  # it may have been waiting for this
            self._more_soon()
        if self._reader:
            self._reader.read(chunk)
        return chunk

    def _echo(self, first: Generation) -> Chunk:
        request, start, ids = self.request, self._echoed_tokens, self.request.prompt_ids
        chunk = Chunk(text="" if start else request.echo or "", token_ids=[])
        self._echoed_tokens = len(ids)
        if request.sampling.logprobs:
            assert first.first_start
            scores = first.first_start[1].prompt_scores
            self._echoed_tokens = end = min(start + _SCORED_TOKENS, len(ids))
            chunk.prompt_logprobs = [
                self._logprob(ids[i], scores[i - 1] if i else None) for i in range(start, end)
            ]
        return chunk

    def _logprob(self, token_id: int, score: Score | None) -> Logprob:
        def entry(token_id: int, value: float | None, top: list[Logprob]) -> Logprob:
            if value is not None and not value > _LOWEST_LOGPROB:
                value = _LOWEST_LOGPROB
            return Logprob(token_id, *self._tokenizer.spell(token_id), value, top)

        if score is None:
            return entry(token_id, None, [])
        ids = score.rival_ids[: self.request.sampling.top_logprobs]
        top = [entry(i, value, []) for i, value in zip(ids, score.rival_logprobs, strict=False)]
        return entry(token_id, score.logprob, top)

    def _more_soon(self) -> None:
        asyncio.get_running_loop().call_soon(self.changed.set)  # after other streams' turns
