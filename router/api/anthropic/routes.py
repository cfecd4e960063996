"""The routes of Anthropic's Messages API."""

from starlette.routing import Route

from splitserve.router.api.http.front import HttpFront


def anthropic_routes(front: HttpFront) -> list[Route]:
    return []
