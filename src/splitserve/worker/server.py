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

from splitserve.config import Config
from splitserve.core.cache_layout import CacheLayout
from splitserve.core.holding import TIERS
from splitserve.core.tasks import first_to_end
from splitserve.decode_worker.service import DecodeService
from splitserve.engine.block_pool import BlockChanges
from splitserve.engine.kv_cache import CacheChanges
from splitserve.engine.thread import EngineThread
from splitserve.kv_transfer.directory.publisher import Publisher
from splitserve.kv_transfer.directory.resume_points import ResumePoints, stored_chains
from splitserve.kv_transfer.fill import Transfers
from splitserve.kv_transfer.pool_bytes import BlockBytes
from splitserve.kv_transfer.probe import Prober
from splitserve.kv_transfer.tiers.stack import TierStack
from splitserve.prefill_worker.service import PrefillService
from splitserve.rpc.channels import Channels
from splitserve.rpc.network import join_address
from splitserve.telemetry.tracing import Tracer
from splitserve.v1.decode_pb2 import CacheGroup, WorkerInfo
from splitserve.v1.decode_pb2_grpc import add_DecodeServicer_to_server
from splitserve.v1.doctor_pb2_grpc import add_DoctorServicer_to_server
from splitserve.v1.prefill_pb2_grpc import add_PrefillServicer_to_server
from splitserve.worker.doctor_service import DoctorService
from splitserve.worker.lane_watch import LaneWatch
from splitserve.worker.liveness import watch_engine, watch_rank
from splitserve.worker.loading import Loaded
from splitserve.worker.machine_checks import check_machine, enforce
from splitserve.worker.open_pool import open_pool
from splitserve.worker.pool_pages import PoolPages
from splitserve.worker.ranks.pool import RankedBytes, RankedProber, RankedTransport
from splitserve.worker.slot import WorkerSlot
from splitserve.worker.status import WorkerStatus

logger = logging.getLogger(__name__)
_Publish = Callable[[int, CacheChanges], None]  # what a tier has gained and lost
_ENGINE_SETTINGS = {"kv_blocks", "max_model_len", "max_num_seqs", "max_num_batched_tokens"}
_ENGINE_SETTINGS |= {"spec_method", "spec_model", "spec_tokens", "transport", "kv_offloading_size"}
_ENGINE_SETTINGS |= {"kv_retention_share", "kv_eviction_policy"}


@asynccontextmanager
async def running_worker(
    config: Config, slot: WorkerSlot, loaded: Loaded
) -> AsyncIterator[tuple[WorkerStatus, str]]:
    """A warm worker and its address."""
    async with AsyncExitStack() as stack:
        stack.callback(loaded.end_ranks)
        boot_id = uuid.uuid4().hex
        channels = Channels(config)
        server, port = channels.server(slot.host, slot.port, "--port")
        address = join_address(slot.host, port)
        tracer = Tracer(config, "worker", slot.id)
        stack.push_async_callback(tracer.close)
        enforce(slot.id, check_machine(config, loaded.pool))

        transport = await stack.enter_async_context(
            open_pool(config, slot, loaded.pool, boot_id, server, address, channels)
        )
        layout = loaded.engine.scheduler.cache.layout
        others = loaded.group.others if loaded.group else []
        prober = Prober(transport, loaded.pool, layout.groups[0])
        if loaded.group:
            prober = RankedProber(transport, loaded.pool, layout.groups[0], others)
            transport = await RankedTransport.open(transport, loaded.group, layout.groups[0])
        stack.push_async_callback(prober.close)

        publisher = Publisher(config.redis_url, boot_id) if config.redis_url else None
        if publisher:
            stack.push_async_callback(publisher.close)
        publish = _publishing(publisher, layout)
        open_memory = functools.partial(RankedBytes, loaded.pool, layout, others)
        tiers = _start_tiers(config, loaded, open_memory, publish)
        stack.callback(tiers.close)
        pages = PoolPages(loaded.pool)
        engine = EngineThread(loaded.engine, functools.partial(publish, 0), pages.advance)
        stack.push_async_callback(engine.stop, config.liveness_timeout_s)
        stack.callback(loaded.grammars.close)

        info = _worker_info(config, slot, loaded, boot_id)
        transfers = Transfers(
            info=info,
            engine=engine,
            transport=transport,
            tiers=tiers,
            channels=channels,
            tracer=tracer,
            peer_timeout_s=config.peer_timeout_s,
        )
        stack.push_async_callback(transfers.peers.close)
        worker = WorkerStatus(
            info=info,
            profiles=loaded.profiles,
            engine=engine,
            transfers=transfers,
            pages=pages,
            other_ranks=others,
        )
        transport.on_read = LaneWatch(worker, config.require_rdma).note_read
        decode = DecodeService(engine, transfers, loaded.grammars, worker)
        add_DecodeServicer_to_server(decode, server)
        add_PrefillServicer_to_server(PrefillService(engine, transfers), server)
        add_DoctorServicer_to_server(DoctorService(worker, config, loaded.pool, prober), server)
        await server.start()
        stack.push_async_callback(server.stop, None)
        yield worker, address


async def serve_worker(
    config: Config,
    slot: WorkerSlot,
    loaded: Loaded,
    on_ready: Callable[[str], None],
    draining: asyncio.Event,
) -> None:
    """Serve until cancelled or drained. Routers can set `draining` too. Raises on a fault."""
    async with running_worker(config, slot, loaded) as (worker, address):
        worker.draining = draining
        gc.freeze()  # or each full collection walks all that was imported, stalling streams
        on_ready(address)
        await first_to_end(
            asyncio.shield(worker.engine.ended),
            worker.fatal,
            watch_engine(worker, config.liveness_timeout_s),
            *(watch_rank(worker, rank, config.liveness_timeout_s) for rank in worker.other_ranks),
            _drain(worker, config.drain_timeout_s),
        )


async def _drain(worker: WorkerStatus, timeout_s: float) -> None:
    """A router leaves once its streams have moved or ended, and none of its jobs needs a lease."""
    await worker.draining.wait()
    logger.info("%s: draining", worker.info.id)
    try:
        async with asyncio.timeout(timeout_s):
            while worker.routers:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
    except TimeoutError:
        logger.warning(
            "%s: still in use after drain_timeout_s; routers resume the rest", worker.info.id
        )


def _worker_info(config: Config, slot: WorkerSlot, loaded: Loaded, boot_id: str) -> WorkerInfo:
    pool, scheduler = config.pools.get(slot.pool), loaded.engine.scheduler
    settings = config.for_pool(slot.pool).model_dump(include=_ENGINE_SETTINGS)
    settings |= {"release": version("splitserve"), "device": loaded.pool.device.type}
    settings["tensor_parallel_size"] = slot.ranks
    return WorkerInfo(
        id=slot.id,
        boot_id=boot_id,
        role=slot.role,
        pid=os.getpid(),
        rank_pids=[os.getpid(), *(loaded.group.pids if loaded.group else ())],
        fingerprint=loaded.fingerprint,
        max_model_len=loaded.max_model_len,
        vocab_size=loaded.vocab_size,
        **asdict(scheduler.limits),
        pool=slot.pool,
        shapes=pool.shapes if pool else (),
        min_prompt_tokens=pool.min_prompt_tokens if pool else 0,
        settings={name: "" if value is None else str(value) for name, value in settings.items()},
        config_version=config.version,
        canary=config.canary,
        cache_groups=[CacheGroup(**asdict(group)) for group in scheduler.cache.layout.groups],
    )


def _publishing(publisher: Publisher | None, layout: CacheLayout) -> _Publish:
    if not publisher:
        return lambda tier, changes: None
    if layout.keeps_all:
        return lambda tier, changes: publisher.update(tier, changes.held)
    points = ResumePoints(layout, publisher.update)
    return lambda tier, changes: points.update(tier, *changes)


def _start_tiers(
    config: Config,
    loaded: Loaded,
    open_memory: Callable[[], BlockBytes],
    publish: _Publish,
) -> TierStack:
    engine, loop = loaded.engine, asyncio.get_running_loop()
    assert engine.cost
    stack = TierStack(config, open_memory, engine.scheduler, engine.cost)
    if stack.tiers:
        engine.scheduler.cache.tiers = stack

    def on_change(tier: int, held: BlockChanges) -> None:
        loop.call_soon_threadsafe(publish, tier, CacheChanges(held, []))

    for tier in stack.tiers:
        found = tier.entries.values()
        chains = [] if engine.scheduler.cache.layout.keeps_all else stored_chains(found)
        publish(TIERS[tier.name], CacheChanges(dict(tier.entries), chains))
        tier.start(functools.partial(on_change, TIERS[tier.name]))
    return stack
