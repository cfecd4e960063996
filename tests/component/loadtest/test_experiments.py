import pytest

from splitserve.loadtest import soak as soak_module
from splitserve.loadtest.driver import Pacing, Watch
from splitserve.loadtest.experiment import Experiment
from splitserve.loadtest.load.outline import PlannedRequest
from splitserve.loadtest.load.workload import Load, Workload
from splitserve.loadtest.report.plots import render_page
from splitserve.loadtest.summary import Slo
from splitserve.loadtest.targets.connect import open_target
from support.clusters import cluster_of

SHORT = Workload(Load(mix={"short": 1}, rate_per_s=200, duration_s=0.05, length_scale=0.5))


@pytest.mark.parametrize("start", [1, 100])
async def test_a_sweep_brackets_the_limit_from_either_side(mock, monkeypatch, start):
    async def script(body):
        if body["prompt"] == [0]:
            yield {"error": "overloaded"}
        async for event in mock.whole(body):
            yield event

    def requests(workload):
        refused = 1 if workload.load.rate_per_s <= 13 else 2
        return [PlannedRequest(0, [int(number >= refused)], 1) for number in range(10)]

    mock.script = script
    monkeypatch.setattr(Workload, "requests", requests)
    async with open_target(mock.url) as target:
        experiment = Experiment(mode="sweep", workload=SHORT.changed(rate_per_s=start), slo=Slo())
        found = await experiment.carry_out([target], Watch())
    assert found.best_rate_per_s <= 13 < found.failing_rate_per_s <= found.best_rate_per_s * 1.1


async def test_a_and_b_alternate_on_the_same_prompts_which_each_round_renews(start_mock):
    one, other, names = await start_mock(), await start_mock(), []
    async with open_target(one.url) as a, open_target(other.url) as b:
        experiment = Experiment(mode="ab", workload=SHORT, slo=Slo(), rounds=3)
        results = await experiment.carry_out([a, b], Watch(on_start=names.append))
    assert "".join(name[0] for name in names) == "ABBAAB"
    prompts = [sorted(tuple(body["prompt"]) for body in mock.bodies) for mock in (one, other)]
    assert prompts[0] == prompts[1] == sorted(set(prompts[0]))
    assert "B against A" in render_page(results)


async def test_two_fronts_of_one_cluster_do_not_warm_each_other(tiny):
    load = Load(mix={"short": 1}, rate_per_s=40, duration_s=0.15)
    async with (
        cluster_of(tiny, ["colocated-0"]) as cluster,
        open_target(f"grpc://{cluster.front.address}") as a,
        open_target(str(cluster.front.http.base_url)) as b,
    ):
        experiment = Experiment(mode="ab", workload=Workload(load), slo=Slo(), rounds=3)
        results = await experiment.carry_out([a, b], Watch())
    assert [run.summary.hit_rate for run in results.runs] == [0] * 6


@pytest.mark.parametrize("in_its_pool", [False, True])
async def test_a_soak_flags_a_worker_that_grows_beyond_its_pool(mock, in_its_pool):
    def grow(_):
        grow.size = getattr(grow, "size", 1e8) + 1e7
        mock.metrics = (
            f'splitserve_worker_resident_bytes{{worker="d0"}} {1e8 + grow.size}\n'
            f'splitserve_worker_resident_pool_bytes{{worker="d0"}} {grow.size * in_its_pool}\n'
        )

    mock.card["owned_by"] = "splitserve"
    load = Load(mix={"short": 1}, rate_per_s=50, duration_s=0.5, length_scale=0.1)
    async with open_target(mock.url) as target:
        experiment = Experiment(mode="soak", workload=Workload(load), slo=Slo(), interval_s=0.05)
        results = await experiment.carry_out([target], Watch(on_interval=grow))
    assert len(results.runs[0].intervals) == 10
    assert ("Upward trend: d0_resident_mb" in render_page(results)) != in_its_pool


async def test_a_soak_counts_every_request_but_keeps_only_a_sample(mock, monkeypatch):
    monkeypatch.setattr(soak_module, "SAMPLE_REQUESTS", 10)
    async with open_target(mock.url) as target:
        plan = [PlannedRequest(0, [1], 2)] * 50
        soak = soak_module.Soak(Slo(), warmup_s=0, interval_s=60)
        await soak.run(target, plan, Pacing(concurrency=2), Watch())
    assert (soak.summary().requests, soak.summary().attainment, len(soak.sample)) == (50, 1, 10)


@pytest.mark.parametrize("mode", ["run", "sweep", "ab", "soak"])
async def test_stopping_before_any_answer_still_gives_a_report(mock, mode):
    watch = Watch()
    watch.on_start = lambda _: watch.stop.set()
    async with open_target(mock.url) as target:
        experiment = Experiment(mode=mode, workload=SHORT, slo=Slo())
        results = await experiment.carry_out([target] * (1 + (mode == "ab")), watch)
    assert results.interrupted and "Nothing was measured" in render_page(results)
