"""The dashboard and the monitor, and both with a real Prometheus on a live cluster."""

import itertools
import math

import pytest

from support.kube_server import needs
from support.monitoring_chart import RenderError, dashboard, render, rules
from support.prometheus import scraped_cluster
from support.waiting import until

pytestmark = needs("helm")


def graphs(board):
    return {panel["title"]: panel for panel in board["panels"] if panel["type"] != "row"}


def test_a_default_install_needs_no_operator():
    assert render(parts=(), apis=()) == {}
    assert list(render(parts=["dashboard"], apis=())) == ["ConfigMap"]


@pytest.mark.parametrize("part", ["serviceMonitor", "alerts"])
def test_a_missing_operator_is_named(part):
    with pytest.raises(RenderError, match=f"{part}.enabled is set.*install the Prometheus"):
        render(parts=[part], apis=())


def test_labels_reach_the_objects_that_are_selected_by_them():
    objects = render({"monitoring": {"labels": {"release": "stack"}}})
    labels = {kind: found["metadata"]["labels"] for kind, found in objects.items()}
    assert labels["ServiceMonitor"]["release"] == labels["PrometheusRule"]["release"] == "stack"
    assert labels["ConfigMap"]["grafana_dashboard"] == "1"
    selector = objects["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
    assert selector == {"app.kubernetes.io/instance": "chat", "splitserve/part": "router"}


def test_the_monitor_follows_the_routers_to_tls():
    def endpoint(values):
        return render(values)["ServiceMonitor"]["spec"]["endpoints"][0]

    tls, trust = {"tls": {"existingSecret": "cert"}}, {"serverName": "chat.example"}
    plain = endpoint({})
    secure = endpoint(tls | {"monitoring": {"serviceMonitor": {"tlsConfig": trust}}})
    assert secure == plain | {"scheme": "https", "tlsConfig": trust} != plain
    with pytest.raises(RenderError, match="tlsConfig a serverName"):
        endpoint(tls)


def test_it_leads_from_goodput_to_step_time_with_no_panel_over_another():
    board = dashboard()
    first, *_, last = graphs(board)
    assert (first, last) == ("Goodput", "Step time")
    cells = [
        (at["x"] + x, at["y"] + y)
        for at in (panel["gridPos"] for panel in board["panels"])
        for x, y in itertools.product(range(at["w"]), range(at["h"]))
    ]
    assert len(cells) == len(set(cells)) and max(cells)[0] == 23
    assert len({panel["id"] for panel in board["panels"]}) == len(board["panels"])


def test_its_lines_are_the_slos():
    panels = graphs(dashboard({"engine": {"ttft_slo_ms": 750, "tpot_slo_ms": 12.5}}))
    for title, line in {"TTFT": 0.75, "TPOT": 0.0125, "Step time": 0.0125}.items():
        assert panels[title]["fieldConfig"]["defaults"]["thresholds"]["steps"][1]["value"] == line


def test_each_release_has_a_dashboard_of_its_own():
    one, other = dashboard(), dashboard(namespace="other")
    assert one["uid"] != other["uid"] and one["title"] != other["title"]


@needs("prometheus")
async def test_every_query_has_data_from_a_live_cluster(tiny, tmp_path):
    queries = {
        (title, target["legendFormat"]): target["expr"].replace("$__rate_interval", "1m")
        for title, panel in graphs(dashboard()).items()
        for target in panel["targets"]
    }
    assert not any("vector(" in query for query in queries.values())
    # A healthy cluster has these at zero. Every other query must show something above it.
    zeros = {"failed", "outdated", "fallen to TCP"}
    pending = dict(queries)

    async def have_data():
        for (title, legend), query in list(pending.items()):
            series = await prometheus.query(query)
            values = [value for _, value in series]
            may_be_zero = legend in zeros or title == "Preemptions a second"
            if values and all(map(math.isfinite, values)) and (may_be_zero or any(values)):
                del pending[title, legend]
                names = {legend_of(legend, labels) for labels, _ in series}
                assert len(names) == len(series), f"two lines of {title} have one name"
                assert not any("{{" in name for name in names), f"{title} lacks a label"
        return not pending

    async with scraped_cluster(tiny, tmp_path, rules()) as prometheus:
        try:
            await until(have_data)
        finally:
            print("without data:", list(pending))
        # At a time when all four targets answered, a count has one release's workers, once.
        ((_, at_s),) = await until(lambda: prometheus.query("timestamp(sum(up) == 4)"))
        for key, counts in {
            ("Worker states", "{{state}}"): [2],
            ("Workers needed and ready", "{{role}} ready"): [1, 1],
        }.items():
            assert [n for _, n in await prometheus.query(queries[key], time=at_s)] == counts
        routers = await prometheus.query(queries["Routers", "{{pod}}"])
        assert "other" not in {labels["pod"] for labels, _ in routers}


def legend_of(legend, labels):
    for name, value in labels.items():
        legend = legend.replace("{{" + name + "}}", value)
    return legend
