"""What a worker's services share."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import psutil

from splitserve.kv_transfer.transport import Transport
from splitserve.v1.decode_pb2 import BlockCounts, WorkerInfo, WorkerReport
from splitserve.worker.engine_thread import EngineThread
from splitserve.worker.grammars import Grammars

_PROCESS = psutil.Process()


@dataclass(frozen=True, kw_only=True)
class Host:
    info: WorkerInfo
    engine: EngineThread
    transport: Transport
    grammars: Grammars
    block_size: int
    block_bytes: int
    peer_timeout_s: float
    counters: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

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

    def report(self) -> WorkerReport:
        speculator = self.engine.speculator
        totals = {
            "preemptions": self.engine.scheduler.preemptions,
            "draft_tokens": speculator.drafted_tokens if speculator else 0,
        }
        return WorkerReport(
            transport=self.transport.describe(),
            running=self.engine.running,
            waiting=self.engine.waiting,
            resident_bytes=_PROCESS.memory_info().rss,
            resident_pool_bytes=self.engine.pages.resident_bytes,
            blocks=BlockCounts(**asdict(self.engine.ledger)),
            counters={**self.counters, **self.engine.counters, **totals},
            kept_drafts=speculator.kept_counts if speculator else (),
        )
