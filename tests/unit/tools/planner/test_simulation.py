"""The cluster in virtual time, against arithmetic and against itself without its short cuts."""

import pytest

from splitserve.backends.checks.synthetic import LLAMA_8B
from splitserve.config import Config
from splitserve.loadtest.load.outline import Outline, Piece
from splitserve.loadtest.summary import summarize
from splitserve.tools.planner.cluster import VirtualCluster
from splitserve.tools.planner.deployment import Setting
from splitserve.tools.planner.requests import coarse_block_tokens, requests_of
from splitserve.tools.planner.roofline import estimate
from support.planning import A100, workload

COLOCATED = {"prefill": 0, "decode": 0}


def simulate(outlines, hardware=A100, block_tokens=16, jumps=True, **settings):
    cluster = VirtualCluster(Setting(Config(**settings), hardware, block_tokens, jumps))
    records = cluster.run(requests_of(outlines, block_tokens))
    for worker in cluster.deployment.started:
        assert not (worker._cache.pool.ledger().in_use or worker._scheduler.waiting)
        assert not worker.facts.account.own(cluster.env.now).streams
    return records, cluster


def request(send_s, *pieces, output=20):
    pieces = tuple(Piece(*piece) for piece in pieces)
    return Outline(send_s=send_s, pieces=pieces, output_tokens=output, label="")


def test_a_lone_request_takes_the_time_of_its_steps():
    (record,), _ = simulate([request(1, ("a", 1000))], colocated=1, **COLOCATED)
    cost = A100.step.cost()
    assert record.ttft_ms == pytest.approx(
        A100.request_ms + cost.predict_ms(1, 0, 999, 1000**2 / 2)
    )
    assert record.tpot_ms == pytest.approx(cost.predict_ms(1, 1010))


def test_a_hand_off_adds_its_lease_its_bytes_and_a_step_for_the_tail():
    slow = A100.model_copy(update={"transfer_bytes_per_s": 1e9})
    (record,), _ = simulate([request(0, ("a", 1601))], slow, handoff="always")
    cost, transfer_ms = A100.step.cost(), 1600 * 131_072 / 1e6
    steps_ms = cost.prompt_ms(0, 1600, 8192) + cost.predict_ms(1, 1601)
    assert record.ttft_ms == pytest.approx(A100.request_ms + A100.lease_ms + transfer_ms + steps_ms)


@pytest.mark.parametrize(("prefill", "decode"), [(2, 4), (4, 2), (16, 16)])
def test_roles_have_their_own_costs_and_pools_and_hand_off_rank_to_rank(prefill, decode):
    costs = {ranks: estimate("a100", LLAMA_8B, Config(), ranks) for ranks in (prefill, decode)}
    sizes = {"prefill_tensor_parallel_size": prefill, "decode_tensor_parallel_size": decode}
    (record,), cluster = simulate([request(0, ("a", 1537))], costs, 256, handoff="always", **sizes)
    first, second = costs[prefill].step.cost(), costs[decode].step.cost()
    steps_ms = first.prompt_ms(0, 1536, 8192) + second.predict_ms(1, 1537)
    transfer_ms = 1536 * 131_072 / 25e6 / min(prefill, decode, LLAMA_8B.kv_heads)
    assert record.ttft_ms == pytest.approx(A100.request_ms + A100.lease_ms + transfer_ms + steps_ms)
    pools = [256 * worker.facts.total_blocks for worker in cluster.deployment.started]
    assert pools == pytest.approx([costs[n].pool_tokens for n in (prefill, decode)], abs=256)


def test_a_shared_prefix_is_computed_once_and_a_lookalike_is_not_taken_for_it():
    outlines = [
        request(0, ("system", 2048), ("a", 100)),
        request(5, ("system", 2048), ("b", 100)),
        request(10, ("other", 2048), ("a", 100)),
    ]
    records, _ = simulate(outlines, prefill=2, decode=2)
    assert [record.cached_tokens for record in records] == [0, 2048, 0]


def test_later_turns_reuse_their_past_and_several_answers_are_all_given():
    outlines = list(workload("long_conversation,structured_or_parallel", 2, 10).outlines())
    records, _ = simulate(outlines, prefill=1, decode=2)
    assert len(records) == sum(1 + len(outline.next_turns) for outline in outlines)
    turns = [turn for outline in outlines for turn in outline.next_turns]
    expected = sum(o.choices * o.output_tokens for o in outlines) + sum(
        t.output_tokens for t in turns
    )
    assert sum(record.output_tokens for record in records) == expected
    assert summarize([r for r in records if r.label == "long_conversation"]).hit_rate > 0.7


def test_busy_neighbours_slow_each_other_by_the_profiles_contention():
    shared = A100.model_copy(update={"contention": 0.5})

    def tpot_ms(count):
        outlines = [request(0, (str(n), 8), output=200) for n in range(count)]
        settings = {"colocated": 2, "routing_policy": "round_robin"} | COLOCATED
        return simulate(outlines, shared, **settings)[0][0].tpot_ms

    assert tpot_ms(2) / tpot_ms(1) == pytest.approx(1.5, rel=0.01)


@pytest.mark.parametrize("roles", [{"prefill": 1, "decode": 2}, {"colocated": 3} | COLOCATED])
def test_pools_too_small_for_their_streams_preempt_and_still_end_every_request(roles):
    outlines = list(workload("long_output,shared_prefix", 20, 5).outlines())
    records, cluster = simulate(outlines, kv_blocks=96, **roles)
    assert sum(worker.preemptions.total() for worker in cluster.deployment.started)
    assert [record.output_tokens for record in records] == [o.output_tokens for o in outlines]


def test_jumping_over_steady_steps_changes_no_request():
    outlines = list(workload("short,long_input,long_output", 6, 20).outlines())
    stepped, jumped = (
        simulate(outlines, jumps=jumps, routing_policy="round_robin", prefill=1, decode=2)[0]
        for jumps in (False, True)
    )
    for one, other in zip(stepped, jumped, strict=True):
        assert one.chunk_s == pytest.approx(other.chunk_s, abs=1e-6)


@pytest.mark.parametrize("roles", [{"prefill": 2, "decode": 2}, {"colocated": 4} | COLOCATED])
def test_jumps_and_coarse_blocks_together_agree_with_the_exact_simulation(roles):
    outlines = [
        Outline(
            send_s=o.send_s,
            pieces=(Piece(f"document/{n % 150}", 3000), *o.pieces),
            output_tokens=o.output_tokens,
            label="",
        )
        for n, o in enumerate(workload("3500/100", 4, 100).outlines())
    ]
    assert coarse_block_tokens(outlines, 16) == 16, "a small load needs no short cut"
    assert coarse_block_tokens(40 * outlines, 16) == 256
    exact = summarize(simulate(outlines, jumps=False, **roles)[0])
    quick = summarize(simulate(outlines, block_tokens=256, **roles)[0])
    assert quick.output_tokens_per_s == pytest.approx(exact.output_tokens_per_s, rel=0.01)
    assert quick.hit_rate == pytest.approx(exact.hit_rate, abs=0.03)
    assert quick.tpot_ms.p50 == pytest.approx(exact.tpot_ms.p50, rel=0.05)
    assert quick.ttft_ms.p50 == pytest.approx(exact.ttft_ms.p50, rel=0.1)
