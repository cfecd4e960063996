"""Answers the requests that make a response, or count its prompt."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from splitserve.router.admission.quotas import RequestContext
from splitserve.router.api.http.front import GenerationResponse, HttpFront, resume_token_of
from splitserve.router.api.http.replies import json_response
from splitserve.router.api.responses.adoption import Adoption
from splitserve.router.api.responses.archive import Archive
from splitserve.router.api.responses.background import Background
from splitserve.router.api.responses.foreground import send_events, send_whole
from splitserve.router.api.responses.intake import Intake
from splitserve.router.api.responses.listeners import Listeners
from splitserve.router.api.responses.requests import ResponseRequest, read_request
from splitserve.router.streams.resume_token import resume_error


class Creation:
    def __init__(self, front: HttpFront, archive: Archive, listeners: Listeners) -> None:
        router = front.router
        self._front = front
        self._archive = archive
        self._listeners = listeners
        self._intake = Intake(router, archive)
        self._background = Background(router, archive)
        if archive.store.is_shared:
            adoption = Adoption(router, archive, self._intake, self._background)
            router.resources.callback(asyncio.create_task(adoption.watch()).cancel)

    async def create(self, request: Request) -> Response:
        async with AsyncExitStack() as holds:
            context = holds.enter_context(self._front.admit(request, "resp"))
            asked, resume_token = await self._read(request, context), resume_token_of(request)
            options = asked.options
            if resume_token and options.background:
                raise resume_error("is not from a background response")
            generation = await self._intake.accept(asked, context, resume_token)
            holds.push_async_callback(generation.chunks.aclose)
            if not options.background:
                write = partial(send_whole, self._archive, generation)
                if options.stream:
                    ids = self._front.event_ids(generation.cursor)
                    write = partial(send_events, self._archive, generation, ids)
                return GenerationResponse(write, holds.pop_all())
            await self._background.begin(asked, generation, holds)
        if options.stream:
            return self._listeners.stream(generation.key, generation.reply.response, 0)
        response = json_response(generation.reply.response)
        response.headers["x-request-id"] = context.request_id
        return response

    async def count_tokens(self, request: Request) -> Response:
        with self._front.admit(request) as context:
            count = await self._intake.count_tokens(await self._read(request, context), context)
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    async def _read(self, request: Request, context: RequestContext) -> ResponseRequest:
        asked = await self._front.read(request, context, read_request)
        self._front.check_model(asked.options.model)
        return asked
