"""Reads a worker's messages as the facts that placement needs."""

import dataclasses
from typing import cast

from splitserve.core.cache_layout import CacheGroup, CacheLayout, Kind
from splitserve.core.costs import StepCost
from splitserve.core.holding import TIERS
from splitserve.router.placement.facts import Worker
from splitserve.v1 import decode_pb2 as pb


def worker_of(info: pb.WorkerInfo, root: bytes, report: pb.WorkerReport) -> Worker:
    return Worker(
        id=info.id,
        role=info.role,
        kv_key=root + info.fingerprint.get("protocol", "").encode(),
        layout=_cache_layout(info),
        max_model_len=info.max_model_len,
        max_num_seqs=info.max_num_seqs,
        chunk_tokens=info.max_num_batched_tokens,
        chunk_tokens_beside_decode=info.max_prefill_beside_decode,
        pool=info.pool,
        shapes=frozenset(info.shapes),
        min_prompt_tokens=info.min_prompt_tokens,
        cost=_step_cost(report.cost),
    )


def with_new_info(worker: Worker, info: pb.WorkerInfo) -> Worker:
    """New facts on the same account, so a route that was chosen keeps its old roles."""
    return dataclasses.replace(
        worker,
        role=info.role,
        max_num_seqs=info.max_num_seqs,
        chunk_tokens=info.max_num_batched_tokens,
        chunk_tokens_beside_decode=info.max_prefill_beside_decode,
    )


def apply_report(worker: Worker, report: pb.WorkerReport) -> None:
    worker.cost, worker.pull_block_ms = _step_cost(report.cost), report.pull_block_ms
    # A newer worker may have a tier that this router does not know.
    reload_ms, blocks = report.reload_block_ms, report.blocks
    worker.reload_block_ms = {TIERS[name]: reload_ms[name] for name in reload_ms if name in TIERS}
    worker.total_blocks, worker.used_blocks = blocks.total, blocks.in_use
    worker.free_blocks, worker.spare_blocks = blocks.free, blocks.spare


def _cache_layout(info: pb.WorkerInfo) -> CacheLayout:
    groups = tuple(
        CacheGroup(
            cast(Kind, group.kind), group.layers, group.parts, group.part_bytes, group.window
        )
        for group in info.cache_groups
    )
    ranks = max(len(info.rank_pids), 1)
    return CacheLayout(int(info.fingerprint["block_size"]), groups or (CacheGroup(),), ranks)


def _step_cost(fit: pb.CostFit) -> StepCost:
    prices = fit.ms_per_attended_token, fit.prompt_share, fit.ms_per_prompt_pair
    return StepCost(dict(fit.ms_by_tokens), *prices)
