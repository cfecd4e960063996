"""`/version` and `/openapi.json`, under vLLM's names. Like the probes, they need no key."""

import asyncio
from importlib.metadata import version

import orjson
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from splitserve.core.tasks import in_thread
from splitserve.router.api.description.openapi import Bodies, write_document
from splitserve.router.api.http.replies import json_response


def description_routes(bodies: Bodies) -> list[Route]:
    release = version("splitserve")
    document, writing = b"", asyncio.Lock()

    async def get_version(_: Request) -> Response:
        return json_response({"version": release})

    async def get_document(_: Request) -> Response:
        nonlocal document
        async with writing:
            document = document or await in_thread(
                lambda: orjson.dumps(write_document(release, bodies))
            )
        return Response(document, media_type="application/json")

    return [Route("/version", get_version), Route("/openapi.json", get_document)]
