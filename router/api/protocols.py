"""Registers the protocols. To add one, write its folder and name it here."""

from collections.abc import Coroutine

import grpc
from starlette.types import ASGIApp

from splitserve.core.requests.chat import Chat
from splitserve.router.api.admin.routes import (
    DrainRequest,
    ScaleRequest,
    StepsRequest,
    admin_routes,
)
from splitserve.router.api.anthropic.options import MessageOptions
from splitserve.router.api.anthropic.routes import anthropic_routes
from splitserve.router.api.description.openapi import Bodies
from splitserve.router.api.description.routes import description_routes
from splitserve.router.api.grpc.service import GrpcFront
from splitserve.router.api.http.front import HttpFront
from splitserve.router.api.openai.options import (
    ChatOptions,
    CompletionOptions,
    DetokenizeRequest,
    TokenizeBody,
)
from splitserve.router.api.openai.routes import openai_routes
from splitserve.router.api.responses.options import ResponseOptions
from splitserve.router.api.responses.routes import responses_routes
from splitserve.router.core import Router

_HTTP_PROTOCOLS = (openai_routes, responses_routes, anthropic_routes, admin_routes)
# For /openapi.json. `description/operations.py` has the rest that it says of each route.
_BODIES: Bodies = {
    "/v1/chat/completions": (Chat, ChatOptions),
    "/v1/completions": (CompletionOptions,),
    "/v1/responses": (ResponseOptions,),
    "/v1/responses/input_tokens": (ResponseOptions,),
    "/v1/messages": (MessageOptions,),
    "/v1/messages/count_tokens": (MessageOptions,),
    "/tokenize": (Chat, TokenizeBody),
    "/detokenize": (DetokenizeRequest,),
    "/admin/scale": (ScaleRequest,),
    "/admin/drain": (DrainRequest,),
    "/admin/steps": (StepsRequest,),
}


def http_app(router: Router) -> ASGIApp:
    front = HttpFront(router)
    routes = [route for routes_of in _HTTP_PROTOCOLS for route in routes_of(front)]
    return front.app(routes + description_routes(_BODIES))


def add_grpc_services(router: Router, server: grpc.aio.Server) -> Coroutine[None, None, None]:
    """Returns the job that keeps their health status current."""
    return GrpcFront(router, server).publish_health()
