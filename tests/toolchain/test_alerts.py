"""The rendered alerts, under promtool and against a live router's metrics."""

import json
import re
import subprocess
from dataclasses import dataclass, field, replace

import pytest

from support.kube_server import ROOT, needs
from support.monitoring_chart import SCOPE, RenderError, alerts, dashboard, rules
from support.prometheus import scraped_cluster
from support.waiting import until

pytestmark = needs("helm")

SLOS = {"engine": {"ttft_slo_ms": 2000, "tpot_slo_ms": 100}}
HEALTHY_MINUTES, MINUTES = 25, 75
WORKERS = {"worker-0": "prefill", "worker-1": "decode"}
FINGERPRINT = ["protocol", "weights", "tokenizer", "rope", "norm_eps", "heads", "dtype", "layout"]
FINGERPRINT += ["block_size", "attention", "quantization", "kv_dtype"]
BOUNDS = ("0.03", "0.075", "0.1", "0.3", "1.0", "2.0", "5.0", "+Inf")
COUNTER = re.compile("_(total|bucket|sum|count)$")


@dataclass(frozen=True)
class Minute:
    """What a cluster does in a minute. A healthy one, unless told otherwise."""

    is_scraped: bool = True
    # Of all routers together.
    requests: int = 120
    missed: int = 6
    failed: int = 0
    refused: dict = field(default_factory=dict)
    rejected: dict = field(default_factory=dict)
    ttft_s: float = 0.9
    tpot_s: float = 0.07
    hit_rate: float = 0.6
    versions: tuple = ("v1", "v1")
    # Of both workers.
    state: str = "ready"
    # Of worker-1.
    track: str = "stable"
    weights: str = "same"
    outdated: int = 0
    peer_outdated: int = 0
    waiting: float = 3
    in_use: int = 80
    preemptions: int = 8
    drafts: int = 600
    acceptance: float = 0.6
    pulls: int = 60
    pull_s: float = 0.3
    pull_failures: int = 2
    on_tcp: int = 0

    def router_samples(self, router, routers):
        def counter(name, total, **labels):
            return name, labels, total / routers

        yield "config_info", {"part": "router", "config_version": self.versions[router]}, 1
        yield counter("slo_requests_total", self.requests)
        yield counter("slo_missed_requests_total", self.missed)
        yield counter("prompt_tokens_total", 100 * self.requests, shape="chat")
        yield counter("cached_tokens_total", 100 * self.requests * self.hit_rate, shape="chat")
        if self.failed:
            yield counter("requests_total", self.failed, shape="chat", outcome="failed")
        for cause, count in self.refused.items():
            yield counter("refusals_total", count, tenant="default", cause=cause)
        for (tenant, status), count in self.rejected.items():
            yield counter("rejections_total", count, tenant=tenant, status=status)
        for name, took_s in {"ttft_seconds": self.ttft_s, "tpot_seconds": self.tpot_s}.items():
            yield counter(f"{name}_count", self.requests, shape="chat")
            yield counter(f"{name}_sum", self.requests * took_s, shape="chat")
            for bound in BOUNDS:
                within = self.requests * (took_s <= float(bound))
                yield counter(f"{name}_bucket", within, shape="chat", le=bound)

    def worker_samples(self):
        yield "info", {"state": self.state, "track": self.track}, 1
        yield "fingerprint_info", dict.fromkeys(FINGERPRINT, "same") | {"weights": self.weights}, 1
        yield "kv_blocks", {"state": "in_use"}, self.in_use
        yield "kv_blocks", {"state": "cached"}, 100 - self.in_use
        yield "kv_blocks", {"state": "free"}, 0
        yield "preemptions_total", {"tenant": "default"}, self.preemptions
        for name, value in {
            "outdated": self.outdated,
            "waiting_requests": self.waiting,
            "draft_tokens_total": self.drafts,
            "accepted_draft_tokens_sum": self.drafts * self.acceptance,
            "transfers_total": self.pulls,
            "transfer_seconds_total": self.pulls * self.pull_s,
            "transfer_failures_total": self.pull_failures,
            "transport_degraded": self.on_tcp,
        }.items():
            yield name, {}, value

    def samples(self, router, routers):
        """The name, labels and value of each; of a counter, what it grows by."""
        yield from self.router_samples(router, routers)
        peer = replace(IDLE, state=self.state, outdated=self.peer_outdated)
        for (worker, role), minute in zip(WORKERS.items(), (peer, self), strict=True):
            for name, labels, value in minute.worker_samples():
                yield f"worker_{name}", labels | {"worker": worker, "role": role}, value


HEALTHY = Minute()
IDLE = Minute(
    requests=0, missed=0, waiting=0, in_use=0, preemptions=0, drafts=0, pulls=0, pull_failures=0
)


def turns(**changes):
    """A healthy cluster changes for good. A change may be a function of the minutes since."""
    return [HEALTHY] * HEALTHY_MINUTES + [
        Minute(**{name: to(since) if callable(to) else to for name, to in changes.items()})
        for since in range(MINUTES - HEALTHY_MINUTES)
    ]


def firing(alert, **labels):
    return {"alertname": f"Splitserve{alert}", **labels}


def transport(cause):
    return firing("TransportDegraded", worker="worker-1", cause=cause)


def drift(cause):
    return firing("ConfigDrift", cause=cause)


DOWN, GOODPUT = firing("Down"), firing("GoodputLow")
# Each history, and every alert that it ever fires.
FAULTS = {
    "no router": (turns(is_scraped=False), [DOWN]),
    "no worker": (turns(state="unreachable"), [DOWN]),
    "missed SLOs": (turns(missed=18), [GOODPUT]),
    "failures": (turns(failed=12), [GOODPUT]),
    "nothing but failures": ([replace(IDLE, failed=9)] * MINUTES, [GOODPUT]),
    "a full queue": (turns(refused={"queue": 12}), [GOODPUT]),
    "a router with no worker": (turns(refused={"unavailable": 12}), [GOODPUT]),
    "a lost key": ([replace(IDLE, rejected={("-", 401): 120})] * MINUTES, [GOODPUT]),
    "a renamed model": (turns(rejected={("default", 404): 200}), [GOODPUT]),
    "late first tokens": (turns(ttft_s=3), [GOODPUT]),
    "slow streams": (turns(tpot_s=0.2), [GOODPUT]),
    "a growing queue": (turns(waiting=lambda since: 3 + since), [firing("QueueGrowing")]),
    "a stuck queue": (turns(requests=0, missed=0, preemptions=0), [firing("QueueGrowing")]),
    "a full pool": (turns(in_use=95), [firing("PoolFull", worker="worker-1")]),
    "preemptions": (turns(preemptions=16), [firing("PreemptionStorm")]),
    "a fall in hit rate": (turns(hit_rate=0.1), [firing("HitRateFell")]),
    "rejected drafts": (turns(acceptance=0.2), [firing("AcceptanceLow")]),
    "failing pulls": (turns(pull_failures=10), [transport("failures")]),
    "no pull succeeds": (turns(pulls=0), [transport("failures")]),
    "slow pulls": (turns(pull_s=0.6), [transport("slow")]),
    "a fall to TCP": (turns(on_tcp=1), [transport("tcp")]),
    "a stuck rollout": (turns(outdated=1, weights="old"), [drift("rollout")]),
    "unlike weights": (turns(weights="other"), [drift("fingerprint")]),
    "a wrong secret": (turns(state="mismatched"), [DOWN, drift("mismatched")]),
}
HARMLESS = {
    "healthy": turns(),
    "idle": [IDLE] * MINUTES,
    "traffic ends": [HEALTHY] * HEALTHY_MINUTES + [IDLE] * (MINUTES - HEALTHY_MINUTES),
    "traffic begins": [IDLE] * HEALTHY_MINUTES + [HEALTHY] * (MINUTES - HEALTHY_MINUTES),
    "a few bad requests": [replace(IDLE, requests=1, missed=1, ttft_s=4, preemptions=1)] * MINUTES,
    "a bad minute": turns(missed=lambda since: 6 if since else 30),
    "a missed scrape": turns(is_scraped=lambda since: since != 5),
    "a tenant over its quota": turns(refused={"rate": 500}),
    "one broken client": turns(rejected={("default", 400): 60}),
    "a scanner": turns(rejected={("-", 404): 500}),
    "a burst that drains": turns(waiting=lambda since: max(200 - 25 * since, 3)),
    "a hit rate that was always low": [Minute(hit_rate=0.05)] * MINUTES,
    "rejected drafts with time to spare": turns(acceptance=0.2, tpot_s=0.02),
    "a canary": turns(track="canary", weights="new"),
    "a slow rollout": turns(
        peer_outdated=lambda since: int(since < 20),
        outdated=lambda since: int(since < 45),
        weights=lambda since: "old" if since < 45 else "same",
    ),
}


def input_series(history, routers, scope=SCOPE):
    series = {}
    for router in range(routers):
        for index, minute in enumerate(history):
            for name, labels, value in minute.samples(router, routers) if minute.is_scraped else ():
                labels = labels | scope | {"pod": f"router-{router}"}
                series.setdefault((name, selector(labels)), {})[index] = value
    for (name, labels), values in series.items():
        total, texts = 0, []
        for index in range(len(history)):
            total = values.get(index, 0) + (total if COUNTER.search(name) else 0)
            texts.append(total if index in values else "stale" if index - 1 in values else "_")
        yield {"series": f"splitserve_{name}{labels}", "values": " ".join(map(str, texts))}


def selector(labels):
    return "{" + ",".join(f'{name}="{value}"' for name, value in labels.items()) + "}"


def case(name, history, expected, routers=1, beside=()):
    """Of all that fires at any time, so one alert too many fails it too."""
    fired = f'max_over_time(ALERTS{{alertstate="firing"}}[{MINUTES}m])'
    check = {
        "expr": f"max without (alertstate, severity) ({fired})",
        "eval_time": f"{MINUTES - 1}m",
        "exp_samples": [{"labels": selector(SCOPE | labels), "value": 1} for labels in expected],
    }
    series = [*input_series(history, routers), *beside]
    return {"name": name, "interval": "1m", "input_series": series, "promql_expr_test": [check]}


@pytest.fixture
def promtool(tmp_path):
    def run(cases, values=SLOS):
        (tmp_path / "rules.json").write_text(json.dumps(rules(values)))
        tests = {"rule_files": ["rules.json"], "evaluation_interval": "1m", "tests": list(cases)}
        (tmp_path / "tests.json").write_text(json.dumps(tests))
        for command in ("check rules --lint-fatal rules.json", "test rules tests.json"):
            command = ["promtool", *command.split()]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr

    return run


@needs("promtool")
def test_each_fault_fires_its_alert_and_no_other(promtool):
    promtool(case(name, *fault, routers=2) for name, fault in FAULTS.items())


def test_every_alert_has_a_fault_and_they_are_under_ten():
    tested = {labels["alertname"] for _, expected in FAULTS.values() for labels in expected}
    assert tested == set(alerts()) and len(tested) < 10


@needs("promtool")
def test_nothing_fires_without_a_fault(promtool):
    """The healthy queue and preemptions would fire if each router's copy were counted."""
    promtool(case(name, history, [], routers=2) for name, history in HARMLESS.items())
    promtool(case(name, HARMLESS[name], [], routers=1) for name in ("healthy", "idle"))


@needs("promtool")
def test_routers_of_two_versions_are_drift_unless_it_passes(promtool):
    passing = turns(versions=lambda since: ("v2", "v1" if since < 10 else "v2"))
    lasting = turns(versions=("v2", "v1"))
    promtool([case("passing", passing, [], 2), case("lasting", lasting, [drift("routers")], 2)])


@needs("promtool")
@pytest.mark.parametrize("label", SCOPE)
def test_another_release_neither_fires_nor_hides_an_alert(promtool, label):
    ill = turns(missed=120, waiting=99, in_use=99, preemptions=99, on_tcp=1, outdated=1)
    beside = list(input_series(ill, 1, SCOPE | {label: "other"}))
    promtool([case("well", turns(), [], 1, beside), case("down", *FAULTS["no router"], 1, beside)])


@needs("promtool")
def test_thresholds_move_with_the_slos(promtool):
    def expect(values, *cases):
        promtool([case(str(values), *one) for one in cases], values)

    def slos(ttft_ms, tpot_ms):
        return {"engine": {"ttft_slo_ms": ttft_ms, "tpot_slo_ms": tpot_ms}}

    expect(slos(500, 100), (turns(), [GOODPUT, firing("QueueGrowing"), transport("slow")]))
    expect(slos(2000, 25), (turns(), [GOODPUT]))
    slow = turns(ttft_s=3, tpot_s=0.2, waiting=15, pull_s=2, acceptance=0.2)
    slow_alerts = [GOODPUT, firing("QueueGrowing"), transport("slow"), firing("AcceptanceLow")]
    expect(SLOS, (slow, slow_alerts))
    expect(slos(10_000, 500), (slow, []))
    strict = SLOS | {"monitoring": {"objectives": {"goodput": 0.99}}}
    expect(strict, (turns(), [GOODPUT, firing("PreemptionStorm"), transport("failures")]))


def test_objectives_stand_in_only_for_unset_slos():
    objectives = {"monitoring": {"objectives": {"ttftMs": 700, "tpotMs": 30}}}
    one_set = objectives | {"engine": {"ttft_slo_ms": 900, "tpot_slo_ms": None}}
    assert alerts(one_set) == alerts({"engine": {"ttft_slo_ms": 900, "tpot_slo_ms": 30}})


@pytest.mark.parametrize("goodput", [0, 1, 90])
def test_a_goodput_that_is_no_share_is_refused(goodput):
    with pytest.raises(RenderError, match="goodput"):
        alerts({"monitoring": {"objectives": {"goodput": goodput}}})


@needs("promtool")
def test_tcp_is_no_fault_where_grpc_was_chosen(promtool):
    promtool([case("grpc", turns(on_tcp=1), [])], {"engine": {"transport": "grpc"}})


@needs("promtool")
def test_a_canary_that_is_full_of_copies_is_no_fault(promtool):
    def full(track):
        return turns(track=track, waiting=20, in_use=95, preemptions=99)

    fired = [firing("QueueGrowing"), firing("PreemptionStorm")]
    fired.append(firing("PoolFull", worker="worker-1"))
    shadow = SLOS | {"canary": {"mode": "shadow"}}
    promtool([case("copies", full("canary"), []), case("stable", full("stable"), fired)], shadow)
    promtool([case("a share", full("canary"), fired)])


@needs("promtool")
def test_the_dashboard_sets_only_stable_workers_against_their_need(promtool):
    (panel,) = (p for p in dashboard()["panels"] if p["title"] == "Workers needed and ready")
    (query,) = (t["expr"] for t in panel["targets"] if t["legendFormat"] == "{{role}} ready")
    series = []
    for track in ("stable", "canary"):
        who = SCOPE | {"worker": track, "role": "decode"}
        for name, labels in (("ready", who), ("info", who | {"track": track})):
            series.append({"series": f"splitserve_worker_{name}{selector(labels)}", "values": "1"})
    check = {"expr": query, "exp_samples": [{"labels": '{role="decode"}', "value": 1}]}
    promtool([{"input_series": series, "promql_expr_test": [check]}])


@needs("promtool")
def test_a_notification_says_what_is_wrong_and_where_to_read_on(promtool):
    url = "https://wiki.example/runbook"
    expected = {
        "exp_labels": SCOPE | {"severity": "warning", "worker": "worker-1"},
        "exp_annotations": {
            "summary": "Requests hold 95% of the KV blocks of worker-1.",
            "runbook_url": f"{url}#splitservepoolfull",
        },
    }
    check = {"eval_time": "50m", "alertname": "SplitservePoolFull", "exp_alerts": [expected]}
    full = case("full", *FAULTS["a full pool"]) | {"alert_rule_test": [check]}
    promtool([full], SLOS | {"monitoring": {"alerts": {"runbookUrl": url}}})


def test_every_link_has_its_entry_in_the_runbook():
    links = {rule["annotations"]["runbook_url"] for rule in alerts().values()}
    headings = re.findall(r"^## (Splitserve\w+)$", (ROOT / "docs/runbook.md").read_text(), re.M)
    assert links == {f"docs/runbook.md#{heading.lower()}" for heading in headings}


def test_an_alert_can_be_left_out_by_its_exact_name():
    def without(name):
        return alerts({"monitoring": {"alerts": {"disabled": [name]}}})

    assert set(alerts()) - set(without("SplitservePoolFull")) == {"SplitservePoolFull"}
    with pytest.raises(RenderError, match=r"names PoolFull; the alerts are .*SplitservePoolFull"):
        without("PoolFull")


@needs("prometheus")
async def test_a_live_router_has_all_that_the_alerts_and_these_tests_use(tiny, tmp_path):
    inputs = list(Minute(failed=1, refused={"queue": 1}, rejected={("-", 401): 1}).samples(0, 1))
    live = {}

    async def has_every_metric():
        for labels, _ in await prometheus.query(selector(SCOPE)):
            live.setdefault(labels["__name__"], []).append(labels)
        return all(f"splitserve_{name}" in live for name, _, _ in inputs)

    async def health():
        (group,) = (await prometheus.get("rules"))["groups"]
        return {rule["health"] for rule in group["rules"]} == {"ok"}

    async with scraped_cluster(tiny, tmp_path, rules()) as prometheus:
        await until(has_every_metric)
        await until(health)
        ((_, at_s),) = await until(lambda: prometheus.query("timestamp(sum(up) == 4)"))
        for name in ("SplitserveDown", "SplitserveConfigDrift"):
            assert not await prometheus.query(alerts()[name]["expr"], time=at_s)

    def labels_of(*metrics):
        return {name for metric in metrics for labels in live[metric] for name in labels}

    for name, labels, _ in inputs:
        assert set(labels) <= labels_of(f"splitserve_{name}"), name
    for rule in alerts().values():
        selectors = re.findall(r"(splitserve_\w+)\{(.*?)\}", rule["expr"])
        for metric, matchers in selectors:
            wanted = dict(re.findall(r'(\w+)="(.*?)"', matchers))
            assert set(wanted) <= labels_of(metric), metric
            faults = ("failed", "mismatched", "unavailable")  # which this cluster does not have
            wanted = {pair for pair in wanted.items() if pair[1] not in faults}
            assert any(wanted <= labels.items() for labels in live[metric]), (metric, wanted)
        groupings = re.findall(r"\b(?:by|on|without) \((.*?)\)", rule["expr"])
        grouped = set(re.findall(r"\w+", " ".join(groupings)))
        assert grouped <= labels_of(*(metric for metric, _ in selectors)), rule["alert"]

    # A new part of the fingerprint must join the drift alert.
    fingerprint = labels_of("splitserve_worker_fingerprint_info")
    fingerprint -= labels_of("splitserve_worker_outdated")
    assert fingerprint == set(FINGERPRINT)
    assert ", ".join(FINGERPRINT) in alerts()["SplitserveConfigDrift"]["expr"]
