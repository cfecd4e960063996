"""The loop that turns a request's tokens into chunks. A client's request and its copy share it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable
from typing import cast

from splitserve.core.errors import ResumedElsewhereError
from splitserve.core.outputs import Chunk
from splitserve.core.tasks import TimeSlice
from splitserve.router.admission.quotas import RefusalError
from splitserve.router.admission.request import ValidRequest
from splitserve.router.routing.dispatch import Assigner
from splitserve.router.streams.searches import search_of
from splitserve.text.tokenizer import Tokenizer


class Stream(ABC):
    """A subclass says what else happens at each stage, in the methods named `_on_...`."""

    def __init__(self, request: ValidRequest, assigner: Assigner, tokenizer: Tokenizer) -> None:
        self.request = request
        self._assigner = assigner
        self._changed = asyncio.Event()
        self._searches = [search_of(each, self._changed, tokenizer) for each in request.subrequests]
        self._answers = [answer for search in self._searches for answer in search.answers]

    async def start(self) -> AsyncGenerator[Chunk, None]:
        """Places every prompt, and returns the chunks. Closing them frees the request."""
        chunks = self._run()
        await anext(chunks)
        return cast(AsyncGenerator[Chunk, None], chunks)

    @abstractmethod
    def _on_placed(self) -> None:
        """Every prompt has its workers."""

    @abstractmethod
    def _on_wake(self) -> None:
        """Something has changed, and no answer has been resumed yet. An error ends the stream."""

    @abstractmethod
    def _on_chunk(self, chunk: Chunk, is_last: bool) -> None:
        """The chunk is about to be given out."""

    @abstractmethod
    def _on_end(self, outcome: str) -> None:
        """The outcome is `finished`, `cancelled`, `refused` or `failed`."""

    def _has_caught_up(self) -> bool:
        """It has all that its client had before a resume. An error ends the stream."""
        return True

    def _replay_order(self) -> Iterable[int]:
        """The answer of each chunk that its client has had, in turn."""
        return ()

    async def _run(self) -> AsyncGenerator[Chunk | None, None]:
        """It yields None after placement, so that its `finally` covers every later exit."""
        searches, answers, changed = self._searches, self._answers, self._changed
        firsts = [search.first for search in searches for _ in search.answers]
        unfinished, every_answer = len(answers), range(len(answers))
        outcome = "cancelled"
        turn = TimeSlice()
        try:
            await self._advance(turn)
            self._on_placed()
            while not self._has_caught_up():
                await changed.wait()
                if self._wake():
                    await self._advance(turn)
            yield None
            order = self._replay_order()
            changed.set()
            while unfinished:
                for index in order:
                    if chunk := answers[index].take_chunk(firsts[index]):
                        chunk.index = index
                        if chunk.finish_reason:
                            unfinished -= 1
                        self._on_chunk(chunk, not unfinished)
                        yield chunk
                        if len(answers) > 1 or order is not every_answer:
                            await turn.pass_if_over()
                if unfinished:
                    await changed.wait()
                    if self._wake():
                        await self._advance(turn)
                    order = every_answer
        except ResumedElsewhereError:
            raise
        except Exception as error:
            outcome = "refused" if isinstance(error, RefusalError) else "failed"
            raise
        finally:
            for search in searches:
                search.close()
            self._on_end(outcome if unfinished or outcome == "failed" else "finished")

    def _wake(self) -> bool:
        """Says whether any search needs to advance."""
        self._changed.clear()
        self._on_wake()
        return len(self._searches) > 1 or not self._searches[0].is_steady

    async def _advance(self, turn: TimeSlice) -> None:
        turn.begin()
        for search in self._searches:
            await search.advance(self._assigner)
            if len(self._searches) > 1:
                await turn.pass_if_over()

    def _learn_lengths(self) -> None:
        for search in self._searches:
            for answer in search.answers:
                self._assigner.learn(answer.request, len(answer.token_ids))
