"""A generation as its client sees it: chunks of text, logprobs and tool calls.

A chunk's content follows from its tokens alone, however they arrived. A resume depends on that.
"""

import asyncio
import math
from collections import deque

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
        answer_id = f"{request.id}/{choice}"
        self._reader = MarkupReader(request.markup, answer_id) if request.markup else None
        self._stops = StopStrings(sampling.stop, sampling.include_stop_str_in_output)
        self._takes_runs = not (self._reader or sampling.stop or sampling.logprobs)
        self.reasoning_tokens = 0
        self.position = 0  # its echo's chunks and then its tokens, that it has given out
        self._echo_chunks = int(sampling.echo)
        if sampling.scores_prompt:
            self._echo_chunks = math.ceil(len(request.prompt_ids) / _SCORED_TOKENS)
        self._unsent: deque[Chunk] = deque()
        self._read_tokens = 0  # the reader has said what these are
        self._sent_tokens = 0  # `scores` begins after these
        self._had_tokens = 0  # that its client had before it resumed
        self._cuts: tuple[int, ...] = ()  # a chunk ends after so many tokens

    @property
    def is_far_ahead(self) -> bool:
        return len(self.token_ids) - max(self._sent_tokens, self._had_tokens) >= _UNREAD_TOKENS

    @property
    def has_chunk(self) -> bool:
        return bool(self._unsent)

    def resume(self, position: int, last_start: int) -> None:
        """Its client has come so far. Chunks will end there, and where the last one began."""
        self._had_tokens = max(position - self._echo_chunks, 0)
        self._cuts = last_start - self._echo_chunks, self._had_tokens

    def had_ids(self) -> list[int] | None:
        """The tokens that its client has had, once it has come as far, or has ended."""
        if len(self.token_ids) < self._had_tokens and not self.finish_reason:
            return None
        return self.token_ids[: self._had_tokens] if self.request.max_tokens else []

    def on_tokens(self, token_ids: list[int]) -> None:
        if self._takes_runs and len(self.token_ids) >= self._had_tokens:
            self._take(token_ids)
        else:
            for token_id in token_ids:
                self._take([token_id])
                if self.finish_reason:
                    break
        if self.running and self.is_far_ahead:
            self.stop()

    def take_chunk(self, first: Generation) -> Chunk | None:
        """`first` is the generation that computed the prompt. The caller sets the index."""
        if not self._unsent:
            return None
        if self.position < self._echo_chunks:
            self._more_soon()
            return self._echo(first)
        chunk, sampling = self._unsent.popleft(), self.request.sampling
        count = len(chunk.token_ids)
        self.position += count
        self._sent_tokens += count
        if not self.request.max_tokens:  # its one token was drawn only because a job ends in one
            return Chunk(text="", token_ids=[], finish_reason="length")
        if self.scores:
            if sampling.logprobs:
                chunk.logprobs = [
                    self._logprob(token_id, self.scores[index], sampling.top_logprobs)
                    for index, token_id in enumerate(chunk.token_ids)
                ]
            del self.scores[:count]  # each keeps its worker's whole message alive
        if chunk.tool_calls:
            chunk.tool_calls = join_calls(chunk.tool_calls)
        # One that has stopped may have been waiting for its client to read this.
        if self._unsent or not (self.running or self.finish_reason):
            self._more_soon()
        return chunk

    def _take(self, token_ids: list[int]) -> None:
        sampling, start = self.request.sampling, len(self.token_ids)
        shown = token_ids = self._append(token_ids)
        if self.finish_reason == "stop" and not sampling.include_stop_str_in_output:
            shown = token_ids[:-1]
        text = self._text.push_all(shown, self._tokenizer.whole_texts)
        if self._unsent and self._takes_runs and not (self.finish_reason or start in self._cuts):
            self._unsent[-1].text += text
            self._unsent[-1].token_ids += token_ids
            return
        piece = Chunk(text=text, token_ids=token_ids)
        if self.finish_reason:
            piece.text += self._text.flush()
        if self._reader:
            self._read_markup(self._reader, piece)
        if sampling.stop:
            piece.text = self._cut_at_stop(piece.text)
        if self.finish_reason:
            piece.finish_reason, piece.stop_string = self.finish_reason, self._stops.found
        if self._unsent and start not in self._cuts and self._may_join(self._unsent[-1], piece):
            _join(self._unsent[-1], piece)
        else:
            self._unsent.append(piece)

    def _may_join(self, chunk: Chunk, piece: Chunk) -> bool:
        """No chunk hides the order of reasoning, text and calls, or which a logprob belongs to."""
        if self.request.sampling.logprobs and (
            len(chunk.token_ids) >= _SCORED_TOKENS or _parts(chunk) != _parts(piece)
        ):
            return False
        if not self._reader:
            return True
        earlier, later = _parts(chunk), _parts(piece)
        return not (earlier and later) or len(earlier | later) == 1

    def _read_markup(self, reader: MarkupReader, piece: Chunk) -> None:
        piece.finish_reason = self.finish_reason
        reader.read(piece)
        if piece.reasoning_content:  # with the tokens that the reader had held back
            self.reasoning_tokens += len(self.token_ids) - self._read_tokens
        if piece.reasoning_content or piece.text or piece.tool_calls:
            self._read_tokens = len(self.token_ids)
        self.finish_reason = piece.finish_reason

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
        request, start, ids = self.request, self.position * _SCORED_TOKENS, self.request.prompt_ids
        chunk = Chunk(text="" if start else request.echo or "", token_ids=[])
        self.position += 1
        if request.sampling.scores_prompt:
            assert first.first_start
            scores = first.first_start.start.prompt_scores
            count = request.sampling.prompt_top_logprobs
            end = min(start + _SCORED_TOKENS, len(ids))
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


def _parts(chunk: Chunk) -> set[str | int]:
    """What it adds to: the reasoning, the text, and each call by its index."""
    parts: set[str | int] = {name for name in ("reasoning_content", "text") if getattr(chunk, name)}
    if calls := chunk.tool_calls:
        parts |= {calls[0].index, calls[-1].index}
    return parts


def _join(chunk: Chunk, piece: Chunk) -> None:
    chunk.text += piece.text
    chunk.token_ids += piece.token_ids
    chunk.reasoning_content += piece.reasoning_content
    chunk.tool_calls += piece.tool_calls
    chunk.finish_reason, chunk.stop_string = piece.finish_reason, piece.stop_string
