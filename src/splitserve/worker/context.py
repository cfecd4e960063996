"""What a worker's services share."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import grpc
import psutil

from splitserve.config import Role
from splitserve.engine.plan import SchedulerLimits
from splitserve.kv_transfer.connections import Connections
from splitserve.kv_transfer.tiers.stack import TierStack
from splitserve.kv_transfer.transport import Transport
from splitserve.rpc.channels import Channels
from splitserve.telemetry.tracing import Tracer
from splitserve.v1.decode_pb2 import BlockCounts, CostFit, WorkerInfo, WorkerReport
from splitserve.worker.engine_thread import EngineThread
from splitserve.worker.grammars import Grammars
from splitserve.worker.ranks.link import RankLink

_PROCESS = psutil.Process()
_FIRST_BYTES_PER_MS = 4e6  # of a read from a peer, until one has been timed
_TIMING_BLOCKS = 512  # the timing follows about so many of the last blocks read


@dataclass(kw_only=True)
class WorkerContext:
    info: WorkerInfo
    profiles: dict[Role, SchedulerLimits]
    engine: EngineThread
    transport: Transport
    others: list[RankLink]  # its other ranks
    tiers: TierStack
    wire: Channels
    channels: Connections[grpc.aio.Channel]  # to peers
    grammars: Grammars
    tracer: Tracer
    block_size: int
    block_bytes: int  # over all its ranks, with each head once
    peer_timeout_s: float
    counters: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    draining: asyncio.Event = field(default_factory=asyncio.Event)
    routers: int = 0  # that are attached
    stalls: int = 0  # of its engine and its other ranks, how many stand still
    fatal: asyncio.Future[None] = field(default_factory=asyncio.Future)  # its error ends the worker

    def __post_init__(self) -> None:
        self._pull_block_ms = self.block_bytes / _FIRST_BYTES_PER_MS

    @property
    def is_stalled(self) -> bool:
        return self.stalls > 0

    def change_role(self, role: Role) -> None:
        """Whatever is submitted from now on meets the new profile."""
        self.info.role = role
        self.engine.call(self.engine.scheduler.change_profile, self.profiles[role])

    def current_info(self) -> WorkerInfo:
        """A profile changes between two steps, and again once the earlier role's streams end."""
        self.info.MergeFrom(WorkerInfo(**asdict(self.engine.scheduler.profile)))
        return self.info

    def refusal(
        self, token_ids: Sequence[int], longest: int, other_ids: Sequence[int]
    ) -> str | None:
        """Kernels trust their input, so nothing that would overrun them may reach the engine."""
        if max(longest, len(token_ids)) > self.info.max_model_len:
            return f"{longest:,} tokens; max_model_len is {self.info.max_model_len:,}"
        every_id = [*token_ids, *other_ids]
        if not token_ids or not 0 <= min(every_id) <= max(every_id) < self.info.vocab_size:
            return f"token ids must be from 0 to {self.info.vocab_size - 1:,}, and at least one"
        return None

    def note_read(self, blocks: int, took_ms: float) -> None:
        self.counters["transfer_bytes"] += blocks * self.block_bytes
        self.counters["transfer_seconds"] += took_ms / 1e3
        # Bounded, or one stalled read would keep this worker from the reads that correct it.
        block_ms = min(took_ms / blocks, 4 * self._pull_block_ms)
        self._pull_block_ms += min(blocks / _TIMING_BLOCKS, 0.25) * (block_ms - self._pull_block_ms)

    def report(self) -> WorkerReport:
        engine, tiers = self.engine, self.tiers.tiers
        speculator, others = engine.speculator, [link.status for link in self.others]
        totals = {
            "draft_tokens": speculator.drafted_tokens if speculator else 0,
            "nan_failures": engine.scheduler.nan_failures,
            "tier_write_failures": sum(tier.write_failures for tier in tiers),
        }
        return WorkerReport(
            transport=self.transport.describe(),
            state="stalled" if self.is_stalled else "draining" * self.draining.is_set(),
            preemptions=dict(engine.scheduler.preemptions),
            running=engine.running,
            waiting=engine.waiting,
            resident_bytes=_PROCESS.memory_info().rss + sum(s.resident_bytes for s in others),
            resident_pool_bytes=engine.pages.resident_bytes + sum(s.pool_bytes for s in others),
            blocks=BlockCounts(**asdict(engine.ledger), spare=engine.scheduler.pool.spare),
            counters={**self.counters, **engine.counters, **totals},
            kept_drafts=speculator.kept_counts if speculator else (),
            cost=CostFit(**engine.cost.arguments()),
            pull_block_ms=self._pull_block_ms,
            reload_block_ms={tier.name: tier.block_ms for tier in tiers},
            tier_blocks={tier.name: len(tier.entries) for tier in tiers},
        )
