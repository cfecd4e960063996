"""Registers the protocols. To add one, write its folder and name it here."""

from collections.abc import Coroutine

import grpc
from starlette.types import ASGIApp

from splitserve.router.api.admin.routes import admin_routes
from splitserve.router.api.anthropic.routes import anthropic_routes
from splitserve.router.api.grpc.service import GrpcFront
from splitserve.router.api.http.front import HttpFront
from splitserve.router.api.openai.routes import openai_routes
from splitserve.router.api.responses.routes import responses_routes
from splitserve.router.core import Router

_HTTP_PROTOCOLS = (openai_routes, responses_routes, anthropic_routes, admin_routes)


def http_app(router: Router) -> ASGIApp:
    front = HttpFront(router)
    return front.app([route for routes_of in _HTTP_PROTOCOLS for route in routes_of(front)])


def add_grpc_services(router: Router, server: grpc.aio.Server) -> Coroutine[None, None, None]:
    """Returns the job that keeps their health status current."""
    return GrpcFront(router, server).publish_health()
