"""Assembles a worker. Every worker serves both roles' services; the role sets its profile."""

import asyncio
import functools
import gc
import logging
import os
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict
from importlib.metadata import version

import grpc

from splitserve.config import Config
from splitserve.core.holding import TIERS
from splitserve.core.tasks import first_to_end
from splitserve.decode_worker.service import DecodeService
from splitserve.kv_transfer.connections import Connections
from splitserve.kv_transfer.directory.publisher import Publisher
from splitserve.kv_transfer.pool_bytes import BlockBytes, PoolBytes
from splitserve.kv_transfer.probe import Prober
from splitserve.kv_transfer.tiers.stack import TierStack
from splitserve.prefill_worker.service import PrefillService
from splitserve.rpc.channels import Channels
from splitserve.rpc.network import join_address
from splitserve.telemetry.tracing import tracer_of
from splitserve.v1.decode_pb2 import WorkerInfo
from splitserve.v1.decode_pb2_grpc import add_DecodeServicer_to_server
from splitserve.v1.doctor_pb2_grpc import add_DoctorServicer_to_server
from splitserve.v1.prefill_pb2_grpc import add_PrefillServicer_to_server
from splitserve.worker.context import WorkerContext
from splitserve.worker.doctor_service import DoctorService
from splitserve.worker.engine_thread import EngineThread
from splitserve.worker.lane_watch import LaneWatch
from splitserve.worker.liveness import watch_engine, watch_rank
from splitserve.worker.loading import Loaded
from splitserve.worker.machine_checks import check_machine
from splitserve.worker.open_pool import open_pool
from splitserve.worker.pool_pages import PoolPages
from splitserve.worker.preflight import heed
from splitserve.worker.ranks.pool import RankedBytes, RankedProber, RankedTransport
from splitserve.worker.slot import WorkerSlot

logger = logging.getLogger(__name__)
_ENGINE_SETTINGS = {"kv_blocks", "max_model_len", "max_num_seqs", "max_num_batched_tokens"}
_ENGINE_SETTINGS |= {"spec_method", "spec_model", "spec_tokens", "transport", "kv_offloading_size"}


@asynccontextmanager
async def running_worker(
    config: Config, assignment: WorkerSlot, loaded: Loaded
) -> AsyncIterator[tuple[WorkerContext, str]]:
    """A warm worker and its address."""
    async with AsyncExitStack() as stack:
        stack.callback(loaded.end_ranks)
        boot_id, wire = uuid.uuid4().hex, Channels(config)
        server, port = wire.server(assignment.host, assignment.port, "--port")
        address = join_address(assignment.host, port)
        tracer = tracer_of(config, "worker", assignment.id)
        stack.push_async_callback(tracer.close)
        heed(assignment.id, check_machine(config, loaded.pool))
        transport = await stack.enter_async_context(
            open_pool(config, assignment, loaded.pool, boot_id, server, address, wire)
        )
        prober = Prober(transport, loaded.pool)
        open_memory: Callable[[], BlockBytes] = functools.partial(PoolBytes, loaded.pool)
        if group := loaded.group:
            prober = RankedProber(transport, loaded.pool, group)
            transport = await RankedTransport.open(transport, group)
            open_memory = functools.partial(RankedBytes, loaded.pool, group, transport.endpoint)
        stack.push_async_callback(prober.close)
        publisher = Publisher(config.redis_url, boot_id) if config.redis_url else None
        if publisher:
            stack.push_async_callback(publisher.close)
        publish = publisher.update if publisher else lambda tier, changes: None
        tiers = _start_tiers(config, loaded, open_memory, publish)
        stack.callback(tiers.close)
        pages = PoolPages(loaded.pool)
        engine = EngineThread(loaded.engine, pages, tiers, functools.partial(publish, 0))
        stack.push_async_callback(engine.stop, config.liveness_timeout_s)
        stack.callback(loaded.grammars.close)
        channels: Connections[grpc.aio.Channel] = Connections(lambda channel: channel.close())
        stack.push_async_callback(channels.close)
        pool = config.pools.get(assignment.pool)
        host = WorkerContext(
            info=WorkerInfo(
                id=assignment.id,
                boot_id=boot_id,
                role=assignment.role,
                pid=os.getpid(),
                rank_pids=[os.getpid(), *(group.pids if group else ())],
                fingerprint=loaded.fingerprint,
                max_model_len=loaded.max_model_len,
                vocab_size=loaded.vocab_size,
                **asdict(engine.scheduler.profile),
                pool=assignment.pool,
                shapes=pool.shapes if pool else (),
                min_prompt_tokens=pool.min_prompt_tokens if pool else 0,
                settings=_settings(config.for_pool(assignment.pool), loaded),
                config_version=config.version,
                canary=config.canary,
            ),
            profiles=loaded.profiles,
            engine=engine,
            transport=transport,
            others=group.links if group else [],
            tiers=tiers,
            wire=wire,
            channels=channels,
            grammars=loaded.grammars,
            tracer=tracer,
            block_size=config.block_size,
            block_bytes=open_memory().block_bytes,
            peer_timeout_s=config.peer_timeout_s,
        )
        transport.on_read = LaneWatch(host, prober, config.require_rdma).note_read
        add_DoctorServicer_to_server(DoctorService(host, config, loaded.pool, prober), server)
        add_DecodeServicer_to_server(DecodeService(host), server)
        add_PrefillServicer_to_server(PrefillService(host), server)
        await server.start()
        stack.push_async_callback(server.stop, None)
        yield host, address


async def serve_worker(
    config: Config,
    assignment: WorkerSlot,
    loaded: Loaded,
    on_ready: Callable[[str], None],
    draining: asyncio.Event,
) -> None:
    """Serve until cancelled or drained. Routers can set `draining` too. Raises on a fault."""
    async with running_worker(config, assignment, loaded) as (host, address):
        host.draining = draining
        gc.freeze()  # or each full collection walks all that was imported, stalling streams
        on_ready(address)
        await first_to_end(
            asyncio.shield(host.engine.ended),
            host.fatal,
            watch_engine(host, config.liveness_timeout_s),
            *(watch_rank(host, link, config.liveness_timeout_s) for link in host.others),
            _drain(host, config.drain_timeout_s),
        )


async def _drain(host: WorkerContext, timeout_s: float) -> None:
    """A router leaves once its streams have moved or ended, and none of its jobs needs a lease."""
    await host.draining.wait()
    logger.info("%s: draining", host.info.id)
    try:
        async with asyncio.timeout(timeout_s):
            while host.routers:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
    except TimeoutError:
        logger.warning(
            "%s: still in use after drain_timeout_s; routers resume the rest", host.info.id
        )


def _settings(config: Config, loaded: Loaded) -> dict[str, str]:
    values = config.model_dump(include=_ENGINE_SETTINGS)
    values |= {"release": version("splitserve"), "device": loaded.pool.device.type}
    values["tensor_parallel_size"] = loaded.group.ranks.count if loaded.group else 1
    return {name: "" if value is None else str(value) for name, value in values.items()}


def _start_tiers(
    config: Config,
    loaded: Loaded,
    open_memory: Callable[[], BlockBytes],
    publish: Callable[[int, dict[bytes, bool]], None],
) -> TierStack:
    engine, loop = loaded.engine, asyncio.get_running_loop()
    assert engine.cost
    stack = TierStack(config, open_memory, engine.scheduler, engine.cost)
    engine.scheduler.reloadable = stack.reloadable
    for tier in stack.tiers:
        on_change = functools.partial(publish, TIERS.index(tier.name))
        tier.start(functools.partial(loop.call_soon_threadsafe, on_change))
    return stack
