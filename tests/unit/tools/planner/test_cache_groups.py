"""The cluster in virtual time, on models that keep a window or a recurrent state."""

import pytest

from splitserve.config import Config
from splitserve.core.cache_layout import CacheGroup, CacheLayout
from splitserve.loadtest.load.outline import Outline, Piece, TurnOutline
from splitserve.loadtest.summary import summarize
from splitserve.tools.planner.cluster import VirtualCluster
from splitserve.tools.planner.deployment import Setting
from splitserve.tools.planner.requests import coarse_block_tokens, requests_of
from support.planning import A100, workload

BLOCK_BYTES = 16 * A100.token_bytes
FULL = CacheGroup("full", part_bytes=BLOCK_BYTES)
WINDOW = CacheGroup("window", part_bytes=BLOCK_BYTES, window=129)
STATE = CacheGroup("state", part_bytes=20 * BLOCK_BYTES)
GROUPS = {"window": (WINDOW,), "mixed": (FULL, WINDOW, WINDOW), "hybrid": (FULL, STATE)}
COLOCATED = {"prefill": 0, "decode": 0}
each_layout = pytest.mark.parametrize("kind", GROUPS)


def simulate(kind, outlines, block_tokens=16, jumps=True, bytes_per_s=25e9, **settings):
    changes = {"layout": CacheLayout(16, GROUPS[kind]), "transfer_bytes_per_s": bytes_per_s}
    setting = Setting(Config(**settings), A100.model_copy(update=changes), block_tokens, jumps)
    cluster = VirtualCluster(setting)
    records = cluster.run(requests_of(outlines, block_tokens))
    for worker in cluster.deployment.started:
        assert not (worker._cache.pool.ledger().in_use or worker._scheduler.waiting)
    return records, cluster


def request(send_s, *pieces, output=20, **more):
    pieces = tuple(Piece(*piece) for piece in pieces)
    return Outline(send_s=send_s, pieces=pieces, output_tokens=output, label="", **more)


@pytest.mark.parametrize(("kind", "blocks"), [("window", 8), ("mixed", 116), ("hybrid", 120)])
def test_a_hand_off_moves_every_full_block_one_window_and_one_state(kind, blocks):
    fast, slow = (
        simulate(kind, [request(0, ("a", 1601))], bytes_per_s=speed, handoff="always")[0][0]
        for speed in (1e18, 1e9)
    )
    assert slow.ttft_ms - fast.ttft_ms == pytest.approx(blocks * BLOCK_BYTES / 1e6)


@each_layout
@pytest.mark.parametrize("block_tokens", [16, 64])
def test_a_next_turn_resumes_at_the_end_of_a_reply_that_was_jumped_over(kind, block_tokens):
    turns = (TurnOutline(think_s=1, prompt_tokens=50, output_tokens=20),)
    outlines = [request(0, ("a", 1000), output=700, next_turns=turns)]
    (_, second), _ = simulate(kind, outlines, block_tokens, colocated=1, **COLOCATED)
    assert second.cached_tokens == 1699 // block_tokens * block_tokens


def test_a_shared_prefix_hits_only_up_to_a_snapshot():
    outlines = [request(5 * n, ("system", 1600), (str(n), 100)) for n in range(3)]
    records, _ = simulate("hybrid", outlines, colocated=1, **COLOCATED)
    interval_tokens = 16 * CacheLayout(16, GROUPS["hybrid"]).snapshot_interval
    assert [record.cached_tokens for record in records] == [0, interval_tokens, 1600]


@each_layout
def test_jumping_over_steady_steps_changes_no_request_and_leaves_the_same_cache(kind):
    outlines = list(workload("short,long_output,long_conversation", 3, 4).outlines())
    (stepped, exact), (jumped, quick) = (
        simulate(kind, outlines, jumps=jumps, routing_policy="round_robin")
        for jumps in (False, True)
    )
    for one, other in zip(stepped, jumped, strict=True):
        assert one.chunk_s == pytest.approx(other.chunk_s, abs=1e-6)
    for one, other in zip(exact.deployment.started, quick.deployment.started, strict=True):
        assert one._cache.pool.entries.keys() == other._cache.pool.entries.keys()


@each_layout
@pytest.mark.parametrize("roles", [{"prefill": 1, "decode": 1}, {"colocated": 1} | COLOCATED])
def test_a_pool_too_small_for_its_streams_still_ends_every_request(kind, roles):
    outlines = [request(n / 100, (str(n), 40), output=600) for n in range(24)]
    records, cluster = simulate(kind, outlines, kv_blocks=128, max_num_batched_tokens=64, **roles)
    assert sum(worker.preemptions.total() for worker in cluster.deployment.started)
    assert [record.output_tokens for record in records] == [600] * 24


def test_a_window_lets_a_pool_serve_sequences_longer_than_itself():
    outlines = [request(0, ("a", 20_000), output=2000)]
    (record,), _ = simulate("window", outlines, kv_blocks=64, max_num_batched_tokens=256)
    assert record.output_tokens == 2000


@pytest.mark.parametrize(("kind", "block_tokens"), [("window", 16), ("mixed", 64), ("hybrid", 128)])
def test_coarse_blocks_stay_small_beside_what_each_group_holds(kind, block_tokens):
    outlines = [
        request(o.send_s, (f"document/{n % 10}", 3000), (str(n), 3500), output=o.output_tokens)
        for n, o in enumerate(workload("3500/100", 2, 20).outlines())
    ]
    assert coarse_block_tokens(400 * outlines, 16, CacheLayout(16, GROUPS[kind])) == block_tokens
    exact, quick = (summarize(simulate(kind, outlines, size)[0]) for size in (16, block_tokens))
    assert quick.hit_rate == pytest.approx(exact.hit_rate, abs=0.03)
    assert quick.tpot_ms.p50 == pytest.approx(exact.tpot_ms.p50, rel=0.05)
    assert quick.ttft_ms.p50 == pytest.approx(exact.ttft_ms.p50, rel=0.1)
