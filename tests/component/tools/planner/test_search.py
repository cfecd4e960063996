import contextlib
from dataclasses import replace

import pytest

from splitserve.backends.checks.synthetic import LLAMA_8B
from splitserve.config import Config
from splitserve.core.errors import SplitserveError
from splitserve.loadtest.load.trace import TraceRequest
from splitserve.loadtest.load.workload import Load, Workload
from splitserve.tools.planner import search
from splitserve.tools.planner.goodput import Setup, Simulator, in_processes
from splitserve.tools.planner.report import verdict
from splitserve.tools.planner.requests import Sample, first_outlines
from splitserve.tools.planner.roofline import estimate
from splitserve.tools.planner.search import Planner
from support.planning import A100, workload

FIXED = {"max_num_batched_tokens": 4096, "max_num_seqs": 64}


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """Saves starting processes for each search. The tests of `splitserve plan` use real ones."""

    @contextlib.contextmanager
    def here(simulator):
        yield lambda queries: [simulator.find_goodput(*query) for query in queries]

    monkeypatch.setattr(search, "in_processes", here)


def planner(mix, ttft=3000, tpot=16, requests=150, **settings):
    config = Config(ttft_slo_ms=ttft, tpot_slo_ms=tpot, block_size=256, **settings)
    return Planner(config=config, hardware=A100, workload=workload(mix), requests=requests)


def test_goodput_is_the_rate_at_which_attainment_crosses_nine_in_ten():
    config, setup = planner("4000/50").config, Setup(2, 1)
    simulator = Simulator(config, A100, Sample.of(first_outlines(workload("4000/50"), 300), 256))
    from_below, from_above = (simulator.find_goodput(setup, 300, guess) for guess in (0.5, 50))
    assert from_below.goodput_per_s == pytest.approx(from_above.goodput_per_s, rel=0.05)
    assert simulator.run(setup, 300, 0.9 * from_below.goodput_per_s).passed
    assert not simulator.run(setup, 300, 1.1 * from_below.goodput_per_s).passed


def test_the_pruned_search_finds_what_the_whole_one_does_with_fewer_splits():
    pruning = planner("4000/50", requests=300, **FIXED)
    pruned, whole = pruning.rank(10), replace(pruning, every_split=True).rank(10)
    assert len(pruned.screened) < len(whole.screened) == 10
    assert pruned.best.goodput_per_s == pytest.approx(whole.best.goodput_per_s, rel=0.05)
    assert pruned.best.setup.prefill > pruned.best.setup.decode
    assert "Disaggregation pays" in " ".join(verdict(pruned, pruning.config, None))


def test_a_large_cluster_is_screened_small_and_its_finalists_run_at_full_size(monkeypatch):
    monkeypatch.setattr(search, "_MOST_SCREENED", 4)
    documents = planner("4000/50", requests=60, **FIXED)
    ranking = documents.rank(6)
    assert ranking.screened_budget.gpus == 4
    assert [outcome.setup.gpus for outcome in ranking.finalists] == [6, 6]
    assert ranking.best.setup.prefill > ranking.best.setup.decode
    assert ranking.best.goodput_per_s > 1.2 * ranking.screened[0].goodput_per_s
    assert "screened on 4 workers" in " ".join(verdict(ranking, documents.config, None))


def test_it_says_when_disaggregation_does_not_pay():
    chats = planner("32/200", tpot=40, requests=250, **FIXED)
    ranking = chats.rank(2)
    assert ranking.best.setup.colocated == 2
    assert "Disaggregation does not pay" in " ".join(verdict(ranking, chats.config, None))


def test_it_finds_the_chunk_size_that_saves_colocated_streams():
    ranking = planner("32/20:3,4000/2", tpot=25, max_num_seqs=64).rank(1)
    default = next(o for o in ranking.screened if not o.setup.max_num_batched_tokens)
    assert ranking.best.setup.max_num_batched_tokens < 2048
    assert ranking.best.goodput_per_s > default.goodput_per_s


def test_it_says_which_slo_no_setup_can_meet():
    hopeless = planner("100/20", tpot=5, requests=20, **FIXED)
    ranking = hopeless.rank_for_rate(10)
    (said,) = verdict(ranking, hopeless.config, 10)
    assert ranking.best is None
    assert said.startswith("No split meets the SLOs") and "TPOT is 10.2 ms, against 5" in said


def test_a_target_rate_gets_the_fewest_workers_that_reach_it():
    documents = planner("4000/50", requests=60, **FIXED)
    ranking = documents.rank_for_rate(5)
    fewer = documents.rank(ranking.budget.gpus - 1)
    assert ranking.best.goodput_per_s >= 5 > fewer.best.goodput_per_s


def test_a_target_rate_is_reached_in_steps_of_a_workers_gpus():
    documents = planner("4000/50", requests=60, tensor_parallel_size=2, **FIXED)
    documents = replace(documents, hardware=estimate("a100", LLAMA_8B, documents.config, 2))
    ranking = documents.rank_for_rate(9)
    fewer = documents.rank(ranking.budget.gpus - 2)
    assert ranking.best.setup.gpus == ranking.budget.gpus == 2 * sum(ranking.best.setup[:3])
    assert ranking.best.goodput_per_s >= 9 > fewer.best.goodput_per_s


def test_too_few_requests_to_load_the_workers_give_no_goodput(monkeypatch):
    monkeypatch.setattr(search, "in_processes", in_processes)  # the error must cross them
    with pytest.raises(SplitserveError, match="even if they come at once"):
        planner("32/8", requests=10, **FIXED).rank(2)


def test_the_rest_of_a_trace_can_overturn_the_ratio_that_its_beginning_wants(monkeypatch):
    monkeypatch.setattr(search, "_LEAST_REQUESTS", 150)
    monkeypatch.setattr(search, "_MOST_REQUESTS", 300)
    lengths = [(100, 100)] * 150 + [(3000, 8)] * 150
    trace = [TraceRequest(n, *pair, ()) for n, pair in enumerate(lengths)]
    drifting = Workload(Load(duration_s=1e9), trace)
    ranking = replace(planner("short", 300, 12, None, **FIXED), workload=drifting).rank(3)
    assert next(o.setup.prefill for o in ranking.screened if o.setup.prefill) == 1
    assert ranking.best_of(colocated=False).setup.prefill == 2
