"""Takes a request for a response to the router, with the stored turns that it continues."""

import contextlib
from collections.abc import AsyncGenerator, Iterator
from functools import partial
from typing import NamedTuple

from splitserve.core.errors import ContextLengthError, InvalidRequestError
from splitserve.core.outputs import Chunk
from splitserve.core.tasks import in_thread
from splitserve.router.admission.quotas import RequestContext
from splitserve.router.api.responses.archive import Archive
from splitserve.router.api.responses.conversation import (
    Message,
    chat_of,
    messages_of,
    without_past_reasoning,
)
from splitserve.router.api.responses.items import Item, item_id
from splitserve.router.api.responses.reply import Reply
from splitserve.router.api.responses.requests import ResponseRequest
from splitserve.router.api.responses.store.port import Key
from splitserve.router.api.responses.truncation import shortenings
from splitserve.router.core import Accepted, Router
from splitserve.router.streams.cursor import Cursor, KnownOutput

_ANSWER_PARTS = 8  # truncation leaves an answer with no limit one such part of the context


class Generation(NamedTuple):
    """A request that the router has accepted."""

    key: Key
    input_items: list[Item]
    chunks: AsyncGenerator[Chunk, None]
    cursor: Cursor
    reply: Reply


class Intake:
    def __init__(self, router: Router, archive: Archive) -> None:
        self._router = router
        self._archive = archive

    async def accept(
        self,
        asked: ResponseRequest,
        context: RequestContext,
        resume_token: str,
        known: KnownOutput | None = None,
    ) -> Generation:
        router = self._router
        asked, messages = await self._resolve(asked, context)
        with _in_this_apis_words():
            chunks, _, cursor = await self._fit(asked, messages, context, resume_token, known)
        response_id = cursor.reply_id.replace("-", "_")
        return Generation(
            Key(context.tenancy.name, response_id),
            _with_ids(asked.items, response_id) if asked.options.store else [],
            chunks,
            cursor,
            Reply(response_id, cursor.created_s, router.config.model_name, asked, router.tokenizer),
        )

    async def count_tokens(self, asked: ResponseRequest, context: RequestContext) -> int:
        asked, messages = await self._resolve(asked, context)
        with _in_this_apis_words():
            chat = await in_thread(partial(chat_of, asked, messages))
            return len(await self._router.tokenize(chat, context))

    async def _resolve(
        self, asked: ResponseRequest, context: RequestContext
    ) -> tuple[ResponseRequest, list[Message]]:
        """The request with its references resolved, and the whole conversation."""
        options, tenant, archive = asked.options, context.tenancy.name, self._archive
        await archive.reads[tenant].acquire()
        context.until_tokenized.callback(archive.reads[tenant].release)
        history = []
        if options.previous_response_id:
            history = await archive.history(Key(tenant, options.previous_response_id))
        asked = asked._replace(items=await archive.resolve(tenant, asked.items))

        def write() -> list[Message]:
            items = history + asked.items
            if options.reasoning.context == "current_turn":
                items = without_past_reasoning(items)
            return messages_of(options.instructions, items)

        return asked, await in_thread(write)

    async def _fit(
        self,
        asked: ResponseRequest,
        messages: list[Message],
        context: RequestContext,
        resume_token: str,
        known: KnownOutput | None,
    ) -> Accepted:
        router, options, longest = self._router, asked.options, self._router.registry.max_model_len
        if options.truncation == "auto" and longest:
            roomy = options.leaving_room(longest // _ANSWER_PARTS)
            attempts = shortenings(messages, longest)
            while shorter := await in_thread(lambda: next(attempts, None)):
                messages = shorter
                with contextlib.suppress(ContextLengthError):
                    chat = await in_thread(partial(chat_of, asked, messages))
                    return await router.accept([chat], roomy, context, resume_token, known)
        chat = await in_thread(partial(chat_of, asked, messages))
        return await router.accept([chat], options, context, resume_token, known)


def _with_ids(items: list[Item], response_id: str) -> list[Item]:
    return [item | {"id": item_id(item["type"], response_id, at)} for at, item in enumerate(items)]


@contextlib.contextmanager
def _in_this_apis_words() -> Iterator[None]:
    """The router calls a conversation `messages`."""
    try:
        yield
    except InvalidRequestError as error:
        if error.field == "messages":
            error.field = "input"
            error.args = (str(error).replace("messages", "input", 1),)
        raise
