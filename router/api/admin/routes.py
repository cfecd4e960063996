"""The operator's routes."""

from typing import Annotated

from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.sampling import Strict, parse
from splitserve.kv_transfer.directory.lookup import Directory
from splitserve.router.api.admin.doctor import examine
from splitserve.router.api.admin.scaler import Scaler
from splitserve.router.api.admin.step_logs import gather_steps
from splitserve.router.api.http.bodies import read_json
from splitserve.router.api.http.errors import NotFoundError
from splitserve.router.api.http.front import HttpFront, authorization_of

_Count = Annotated[int, Field(ge=0, le=10_000)]


class DrainRequest(Strict):
    worker: str


class StepsRequest(Strict):
    after_s: dict[str, float]  # by boot id


class ScaleRequest(Strict):
    prefill: _Count | None = None
    decode: _Count | None = None
    colocated: _Count | None = None


def admin_routes(front: HttpFront) -> list[Route]:
    router = front.router
    config, registry = router.config, router.registry
    scaler = Scaler(config, registry)

    def check(request: Request) -> None:
        only_reads = request.method != "POST"
        router.keys.check_admin(authorization_of(request), only_reads=only_reads)
        if "origin" in request.headers and not only_reads:  # any web page can post to loopback
            raise HTTPException(403, "admin calls are not taken from browsers")

    async def status(request: Request) -> Response:
        check(request)
        own = {"model": config.model_name, "config_version": config.version}
        directory = {"state": await _directory_state(router.directory)}
        parts = {"directory": directory, "workers": registry.status(), "scaling": scaler.status()}
        return JSONResponse(own | parts)

    async def drain(request: Request) -> Response:
        check(request)
        name = parse(DrainRequest, await read_json(request, 1024)).worker
        connections = [each for each in registry.connections.values() if each.info.id == name]
        if not connections:
            names = (
                ", ".join(sorted(each.info.id for each in registry.connections.values())) or "none"
            )
            raise NotFoundError(f"no worker {name!r} is in use; there are: {names:.400}", "worker")
        if len(connections) > 1:
            raise InvalidRequestError(f"{len(connections)} workers are named {name!r}", "worker")
        connections[0].ask_to_drain()
        return JSONResponse({"worker": name, "pid": connections[0].info.pid}, 202)

    async def scale(request: Request) -> Response:
        check(request)
        asked = parse(ScaleRequest, await read_json(request, 1024)).model_dump(exclude_none=True)
        if not asked:
            raise InvalidRequestError("give at least one of prefill, decode and colocated")
        return JSONResponse(await scaler.scale(asked), 202)

    async def doctor(request: Request) -> Response:
        check(request)
        return JSONResponse(await examine(registry))

    async def steps(request: Request) -> Response:
        check(request)
        after_s = parse(StepsRequest, await read_json(request, 2**20)).after_s
        workers = await gather_steps(registry, after_s)
        return JSONResponse({"model": config.model_name, "workers": workers})

    return [
        Route("/admin/status", status),
        Route("/admin/doctor", doctor, methods=["POST"]),
        Route("/admin/steps", steps, methods=["POST"]),
        Route("/admin/drain", drain, methods=["POST"]),
        Route("/admin/scale", scale, methods=["POST"]),
    ]


async def _directory_state(directory: Directory | None) -> str:
    """By a look-up like a request's, since an idle router cannot tell that Redis has frozen."""
    if not directory:
        return "off"
    return "ready" if await directory.answers() else "unreachable"
