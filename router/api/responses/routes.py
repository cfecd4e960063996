"""The routes of OpenAI's Responses API."""

from starlette.routing import Route

from splitserve.router.api.http.front import HttpFront


def responses_routes(front: HttpFront) -> list[Route]:
    return []
