"""Runs every rule, and reports."""

from typing import Any, NamedTuple

from splitserve.tools.monitor.finding import Finding, Goals, some_of
from splitserve.tools.monitor.rules import kv, settings, slos, throughput
from splitserve.tools.monitor.sides import bottleneck
from splitserve.tools.monitor.window import Window

FORMAT_VERSION = 1
_RULES = (
    *(slos.high_ttft, slos.high_tpot, slos.refusals, throughput.low_throughput),
    *(kv.full_pool, kv.hit_rate_fell, kv.slow_transfers),
    *(settings.useless_speculation, settings.differing_workers),
)


class Diagnosis(NamedTuple):
    window: Window
    findings: list[Finding]
    notes: list[str]  # what was not judged, or is no fault

    def as_json(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "interval_s": round(self.window.seconds, 3),
            "bottleneck": bottleneck(self.window),
            "findings": [finding._asdict() for finding in self.findings],
            "notes": self.notes,
        }

    def as_text(self) -> str:
        lines = []
        for finding in self.findings:
            lines += [finding.summary, *(f"  - {fact}" for fact in finding.evidence)]
            lines += [f"  Next: {finding.next_step}", ""]
        count = len(self.findings)
        found = "1 finding" if count == 1 else f"{count or 'No'} findings"
        verdict = f"{found} in {self.window.seconds:.1f} s."
        return "\n".join([*lines, *self.notes, verdict])


def with_router_slos(goals: Goals, window: Window) -> Goals:
    return goals._replace(
        ttft_slo_ms=goals.ttft_slo_ms or window.slo_ms("ttft"),
        tpot_slo_ms=goals.tpot_slo_ms or window.slo_ms("tpot"),
    )


def diagnose(window: Window, goals: Goals) -> Diagnosis:
    goals = with_router_slos(goals, window)
    findings = [finding for rule in _RULES for finding in rule(window, goals)]
    unready = some_of(f"{w.id} ({w.state})" for w in window.workers if w.state != "ready")
    if not window.ready:
        step = "Look at the logs of the controller and the workers."
        evidence = [unready or "the router knows of none"]
        findings.insert(0, Finding("no_workers", "unready", "No worker is ready", evidence, step))
    notes = [f"Not ready: {unready}."] if unready and window.ready else []
    if window.is_idle:
        return Diagnosis(window, findings, [*notes, "The cluster is idle: run this under load."])
    for name, slo_ms in (("ttft", goals.ttft_slo_ms), ("tpot", goals.tpot_slo_ms)):
        if not slo_ms:
            notes.append(f"There is no {name.upper()} SLO to judge by: give --{name}-slo-ms.")
    if not (findings or bottleneck(window)):
        notes.append(f"Nothing queues, so clients set the pace: {throughput.describe_use(window)}.")
    return Diagnosis(window, findings, notes)
