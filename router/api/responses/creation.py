"""Takes a request for a response to the router, with the stored turns that it continues."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack
from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from splitserve.core.errors import ContextLengthError, InvalidRequestError
from splitserve.core.tasks import in_thread
from splitserve.router.admission.quotas import RequestContext
from splitserve.router.api.http.front import GenerationResponse, HttpFront
from splitserve.router.api.http.replies import EVENT_STREAM, json_response, send_body, start_reply
from splitserve.router.api.responses.archive import Archive
from splitserve.router.api.responses.background import Background, Job
from splitserve.router.api.responses.conversation import (
    Message,
    chat_of,
    messages_of,
    without_past_reasoning,
)
from splitserve.router.api.responses.foreground import Generation, send_events, send_whole
from splitserve.router.api.responses.items import Item, item_id
from splitserve.router.api.responses.reply import Reply
from splitserve.router.api.responses.requests import ResponseRequest, read_request
from splitserve.router.api.responses.store.port import Key
from splitserve.router.api.responses.truncation import shortenings
from splitserve.router.core import Accepted

_TENANT_READS = 4
_ANSWER_PARTS = 8  # truncation leaves an answer with no limit one such part of the context


class Creation:
    def __init__(self, front: HttpFront, archive: Archive) -> None:
        # A small request may bring a large conversation out of the store, so they take turns.
        self.reads = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_TENANT_READS))
        self._front = front
        self._router = front.router
        self._archive = archive
        self._background = Background(front.router, archive)

    async def create(self, request: Request) -> Response:
        router = self._router
        async with AsyncExitStack() as holds:
            context = holds.enter_context(self._front.admit(request, "resp"))
            asked, messages = await self._read(request, context)
            with _in_this_apis_words():
                chunks, *_ = await self._accept(asked, messages, context)
            holds.push_async_callback(chunks.aclose)
            response_id = context.request_id.replace("-", "_")
            generation = Generation(
                context.request_id,
                context.tenancy.name,
                _with_ids(asked.items, response_id) if asked.options.store else [],
                chunks,
                Reply(response_id, router.config.model_name, asked, router.tokenizer),
            )
            if not asked.options.background:
                write = send_events if asked.options.stream else send_whole
                return GenerationResponse(
                    partial(write, self._archive, generation), holds.pop_all()
                )
            job = await self._background.start(generation, holds)
        if asked.options.stream:
            return _stream_of(job, context.request_id)
        response = json_response(generation.reply.response)
        response.headers["x-request-id"] = context.request_id
        return response

    async def count_tokens(self, request: Request) -> Response:
        with self._front.admit(request) as context:
            asked, messages = await self._read(request, context)
            with _in_this_apis_words():
                chat = await in_thread(partial(chat_of, asked, messages))
                ids = await self._router.tokenize(chat, context)
        return json_response({"object": "response.input_tokens", "input_tokens": len(ids)})

    async def _read(
        self, request: Request, context: RequestContext
    ) -> tuple[ResponseRequest, list[Message]]:
        """The request with its references resolved, and the whole conversation."""
        asked = await self._front.read(request, context, read_request)
        options, tenant = asked.options, context.tenancy.name
        self._front.check_model(options.model)
        await self.reads[tenant].acquire()
        context.until_tokenized.callback(self.reads[tenant].release)
        history = []
        if options.previous_response_id:
            history = await self._archive.history(Key(tenant, options.previous_response_id))
        asked = asked._replace(items=await self._archive.resolve(tenant, asked.items))

        def write() -> list[Message]:
            items = history + asked.items
            if options.reasoning.context == "current_turn":
                items = without_past_reasoning(items)
            return messages_of(options.instructions, items)

        return asked, await in_thread(write)

    async def _accept(
        self, asked: ResponseRequest, messages: list[Message], context: RequestContext
    ) -> Accepted:
        router, options, longest = self._router, asked.options, self._router.registry.max_model_len
        if options.truncation == "auto" and longest:
            roomy = options.leaving_room(longest // _ANSWER_PARTS)
            attempts = shortenings(messages, longest)
            while shorter := await in_thread(lambda: next(attempts, None)):
                messages = shorter
                with contextlib.suppress(ContextLengthError):
                    chat = await in_thread(partial(chat_of, asked, messages))
                    return await router.accept([chat], roomy, context)
        chat = await in_thread(partial(chat_of, asked, messages))
        return await router.accept([chat], options, context)


def _with_ids(items: list[Item], response_id: str) -> list[Item]:
    return [item | {"id": item_id(item["type"], response_id, at)} for at, item in enumerate(items)]


def _stream_of(job: Job, request_id: str) -> Response:
    """The job goes on if the client leaves."""
    events = asyncio.Queue[bytes]()
    job.listener = events.put_nowait
    holds = AsyncExitStack()
    holds.callback(setattr, job, "listener", None)

    async def write(send: Send) -> None:
        await start_reply(send, request_id, EVENT_STREAM)
        while body := await events.get():
            await send_body(send, body, more=True)
        await send_body(send, b"", more=False)

    return GenerationResponse(write, holds)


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
