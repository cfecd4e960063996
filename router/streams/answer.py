"""A generation as its client sees it: chunks of text, logprobs and tool calls."""

import asyncio

from splitserve.core.outputs import Chunk, Logprob, join_calls
from splitserve.router.admission.request import Subrequest
from splitserve.router.streams.generation import Generation
from splitserve.text.detokenizer import Detokenizer, StopStrings
from splitserve.text.markup_reader import MarkupReader
from splitserve.text.tokenizer import Tokenizer
from splitserve.v1.score_pb2 import Score

_SCORED_TOKENS = 128  # in one chunk: more would hold up other streams, and outgrow a gRPC message
_UNREAD_TOKENS = 1024  # an answer so far ahead of its client stops, and resumes when that reads
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Answer(Generation):
    def __init__(
        self, request: Subrequest, changed: asyncio.Event, choice: int, tokenizer: Tokenizer
    ) -> None:
        super().__init__(request, changed, choice)
        self._tokenizer = tokenizer
        sampling, markers = request.sampling, tokenizer.markers if request.markup else {}
        self._text = Detokenizer(
            tokenizer.backend, request.prompt_ids, markers, sampling.skip_special_tokens
        )
        self._reader = MarkupReader(request.markup) if request.markup else None
        self._stops = StopStrings(sampling.stop, sampling.include_stop_str_in_output)
        self._unsent = Chunk(text="", token_ids=[])
        self.reasoning_tokens = 0
        self._read_tokens = 0  # the reader has said what these are
        self._sent_tokens = 0  # `scores` begins after these
        gives_prompt = sampling.echo or sampling.scores_prompt
        self._echoed_tokens = 0 if gives_prompt else len(request.prompt_ids)

    @property
    def is_far_ahead(self) -> bool:
        return len(self.token_ids) - self._sent_tokens >= _UNREAD_TOKENS

    def on_token(self, token_id: int) -> None:
        super().on_token(token_id)
        text = ""
        if self.finish_reason != "stop" or self.request.sampling.include_stop_str_in_output:
            text = self._text.push(token_id)
        if self.finish_reason:
            text += self._text.flush()
        if self._reader:
            text = self._read_markup(self._reader, text)
        if self.request.sampling.stop:
            text = self._cut_at_stop(text)
        self._unsent.text += text
        if self.running and self.is_far_ahead:
            self.stop()
            # A message's scores come before its tokens.
            del self.scores[len(self.token_ids) - self._sent_tokens :]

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
        chunk, self._unsent = self._unsent, Chunk(text="", token_ids=[])
        chunk.finish_reason = self.finish_reason
        if request.sampling.logprobs and end > start + _SCORED_TOKENS:
            end, chunk.finish_reason = start + _SCORED_TOKENS, None
            self._more_soon()
        if chunk.finish_reason:
            chunk.stop_string = self._stops.found
        chunk.token_ids, self._sent_tokens = self.token_ids[start:end], end
        if request.sampling.logprobs:
            chunk.logprobs = [
                self._logprob(token_id, self.scores[index], request.sampling.top_logprobs)
                for index, token_id in enumerate(chunk.token_ids)
            ]
        del self.scores[: end - start]  # each keeps its worker's whole message alive
        if chunk.tool_calls:
            chunk.tool_calls = join_calls(chunk.tool_calls)
        if not (self.running or self.finish_reason):  # it may have been waiting for this
            self._more_soon()
        return chunk

    def _read_markup(self, reader: MarkupReader, text: str) -> str:
        """Keeps the reasoning and the calls in it, and gives the content."""
        read = Chunk(text=text, token_ids=[], finish_reason=self.finish_reason)
        reader.read(read)
        if read.reasoning_content:  # with the tokens that the reader had held back
            self.reasoning_tokens += len(self.token_ids) - self._read_tokens
        if read.reasoning_content or read.text or read.tool_calls:
            self._read_tokens = len(self.token_ids)
        self._unsent.reasoning_content += read.reasoning_content
        self._unsent.tool_calls += read.tool_calls
        self.finish_reason = read.finish_reason
        return read.text

    def _cut_at_stop(self, content: str) -> str:
        """Only content can stop an answer: a client's stops are not meant for thoughts or calls."""
        may_stop = len(self.token_ids) >= self.request.sampling.min_tokens
        content = self._stops.push(content, may_stop, is_last=bool(self.finish_reason))
        if self._stops.found:
            end = Chunk(text="", token_ids=[], finish_reason="stop")
            if self._reader:  # which knows whether calls came before
                self._reader.read(end)
            self.finish_reason = end.finish_reason
            self.close()
        return content

    def _echo(self, first: Generation) -> Chunk:
        request, start, ids = self.request, self._echoed_tokens, self.request.prompt_ids
        chunk = Chunk(text="" if start else request.echo or "", token_ids=[])
        self._echoed_tokens = len(ids)
        if request.sampling.scores_prompt:
            assert first.first_start
            scores = first.first_start.start.prompt_scores
            count = request.sampling.prompt_top_logprobs
            self._echoed_tokens = end = min(start + _SCORED_TOKENS, len(ids))
            chunk.prompt_logprobs = [
                self._logprob(ids[i], scores[i - 1] if i else None, count)
                for i in range(start, end)
            ]
        return chunk

    def _logprob(self, token_id: int, score: Score | None, top_count: int) -> Logprob:
        def entry(token_id: int, value: float | None, top: list[Logprob]) -> Logprob:
            if value is not None and not value > _LOWEST_LOGPROB:
                value = _LOWEST_LOGPROB
            return Logprob(token_id, *self._tokenizer.spell(token_id), value, top)

        if score is None:
            return entry(token_id, None, [])
        ids = score.top_ids[:top_count]
        top = [entry(i, value, []) for i, value in zip(ids, score.top_logprobs, strict=False)]
        return entry(token_id, score.logprob, top)

    def _more_soon(self) -> None:
        asyncio.get_running_loop().call_soon(self.changed.set)  # after other streams' turns
