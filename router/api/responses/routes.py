"""The routes of OpenAI's Responses API."""

from collections.abc import Mapping
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from splitserve.core.errors import InvalidRequestError
from splitserve.router.api.http.errors import NotFoundError
from splitserve.router.api.http.front import HttpFront, authorization_of
from splitserve.router.api.http.replies import json_response
from splitserve.router.api.responses.archive import Archive
from splitserve.router.api.responses.creation import Creation
from splitserve.router.api.responses.items import Item
from splitserve.router.api.responses.listeners import Listeners, first_wanted, resumed_response
from splitserve.router.api.responses.store.port import Key

_PAGE_SIZES = {str(size): size for size in range(1, 101)}


def responses_routes(front: HttpFront) -> list[Route]:
    router = front.router
    archive = Archive(router.config)
    router.resources.push_async_callback(archive.store.close)
    listeners = Listeners(router, archive)
    creation = Creation(front, archive, listeners)

    def key_of(request: Request, response_id: str = "") -> Key:
        """Quotas are not checked: a tenant at its limit must still be able to poll and cancel."""
        quota = router.keys.quota(authorization_of(request))
        return Key(quota.tenancy.name, response_id or request.path_params["id"])

    async def create(request: Request) -> Response:
        if response_id := resumed_response(request):
            return await listen(request, key_of(request, response_id))
        return await creation.create(request)

    async def get(request: Request) -> Response:
        key, stream = key_of(request), request.query_params.get("stream", "false").lower()
        if stream not in ("true", "false"):
            raise InvalidRequestError("stream: must be true or false", "stream")
        if stream == "true":
            return await listen(request, key)
        async with archive.reads[key.tenant]:
            return json_response((await archive.get(key)).response)

    async def listen(request: Request, key: Key) -> Response:
        first = first_wanted(request, key.response_id)
        async for _ in request.stream():  # after the body, the next message is the client's leaving
            pass
        async with archive.reads[key.tenant]:
            response, is_streamed = await archive.get(key)
        if not is_streamed:
            problem = "only a response made with background and stream keeps its events"
            raise InvalidRequestError(f"stream: {problem}; read it without stream", "stream")
        return listeners.stream(key, response, first)

    async def input_items(request: Request) -> Response:
        key = key_of(request)
        async with archive.reads[key.tenant]:
            return json_response(_page(await archive.input_items(key), request.query_params))

    async def cancel(request: Request) -> Response:
        key = key_of(request)
        async with archive.reads[key.tenant]:
            return json_response(await archive.cancel(key))

    async def delete(request: Request) -> Response:
        key = key_of(request)
        await archive.delete(key)
        return json_response({"id": key.response_id, "object": "response", "deleted": True})

    async def compact(request: Request) -> Response:
        router.keys.quota(authorization_of(request))
        raise NotFoundError("compaction is not supported; set truncation to auto")

    return [
        Route("/v1/responses", create, methods=["POST"]),
        Route("/v1/responses/input_tokens", creation.count_tokens, methods=["POST"]),
        Route("/v1/responses/compact", compact, methods=["POST"]),
        Route("/v1/responses/{id}", get),
        Route("/v1/responses/{id}", delete, methods=["DELETE"]),
        Route("/v1/responses/{id}/input_items", input_items),
        Route("/v1/responses/{id}/cancel", cancel, methods=["POST"]),
    ]


def _page(items: list[Item], query: Mapping[str, str]) -> dict[str, Any]:
    order, size = query.get("order", "desc"), _PAGE_SIZES.get(query.get("limit", "20"))
    if order not in ("asc", "desc"):
        raise InvalidRequestError("order: must be asc or desc", "order")
    if not size:
        raise InvalidRequestError("limit: must be from 1 to 100", "limit")
    if order == "desc":
        items = items[::-1]
    if after := query.get("after"):
        ids = [item["id"] for item in items]
        if after not in ids:
            raise NotFoundError(f"after: no input item has the id {after!r:.80}", "after")
        items = items[ids.index(after) + 1 :]
    page = items[:size]
    return {
        "object": "list",
        "data": page,
        "first_id": page[0]["id"] if page else "",
        "last_id": page[-1]["id"] if page else "",
        "has_more": len(items) > size,
    }
