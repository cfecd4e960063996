"""What a running worker tells its routers about itself: its role, its health and its load."""

import asyncio
from dataclasses import asdict, dataclass, field

import psutil

from splitserve.config import Role
from splitserve.engine.step import SchedulerLimits
from splitserve.engine.thread import EngineThread
from splitserve.kv_transfer.fill import Transfers
from splitserve.v1.decode_pb2 import BlockCounts, CostFit, WorkerInfo, WorkerReport
from splitserve.worker.pool_pages import PoolPages
from splitserve.worker.ranks.connection import RankConnection

_PROCESS = psutil.Process()


@dataclass(kw_only=True)
class WorkerStatus:
    info: WorkerInfo
    profiles: dict[Role, SchedulerLimits]
    engine: EngineThread
    transfers: Transfers
    pages: PoolPages
    other_ranks: list[RankConnection]
    draining: asyncio.Event = field(default_factory=asyncio.Event)
    routers: int = 0  # that are attached
    stalls: int = 0  # of its engine and its other ranks, how many stand still
    fatal: asyncio.Future[None] = field(default_factory=asyncio.Future)  # its error ends the worker

    @property
    def state(self) -> str:
        """Empty while it takes work."""
        if self.stalls:
            return "stalled"
        return "draining" if self.draining.is_set() else ""

    def current_info(self) -> WorkerInfo:
        """The limits change between two steps, and again once the earlier role's streams end."""
        self.info.MergeFrom(WorkerInfo(**asdict(self.engine.limits)))
        return self.info

    def report(self) -> WorkerReport:
        engine, transfers = self.engine, self.transfers
        speculator, tiers = engine.speculator, transfers.tiers.tiers
        others = [rank.status for rank in self.other_ranks]
        totals = {
            "draft_tokens": speculator.drafted_tokens if speculator else 0,
            "nan_failures": engine.nan_failures,
            "tier_write_failures": sum(tier.write_failures for tier in tiers),
        }
        return WorkerReport(
            transport=transfers.transport.describe(),
            state=self.state,
            preemptions=dict(engine.preemptions),
            running=engine.running,
            waiting=engine.waiting,
            resident_bytes=_PROCESS.memory_info().rss + sum(s.resident_bytes for s in others),
            resident_pool_bytes=self.pages.resident_bytes + sum(s.pool_bytes for s in others),
            blocks=BlockCounts(**asdict(engine.ledger)),
            counters={**transfers.counters, **engine.counters, **totals},
            kept_drafts=speculator.kept_counts if speculator else (),
            cost=CostFit(**engine.cost.arguments()),
            pull_block_ms=transfers.pull_block_ms,
            reload_block_ms={tier.name: tier.block_ms for tier in tiers},
            tier_blocks={tier.name: tier.blocks for tier in tiers},
        )
