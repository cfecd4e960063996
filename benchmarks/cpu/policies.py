"""Predictive placement against the fixed rules, on the same prefill worker and decode worker."""

import functools
import itertools
import statistics
import sys
from dataclasses import replace

from benchmarks.cpu.explained import ask_all
from benchmarks.cpu.goodput import chats_and_documents, goodput, slo_from, unloaded_times
from benchmarks.cpu.servers import splitserve, workers
from benchmarks.table import figure, print_figures, print_table
from splitserve.client import AsyncClient
from splitserve.core.errors import SplitserveError
from splitserve.loadtest.summary import Slo
from splitserve.loadtest.targets.connect import open_target

# The share of documents, and thresholds that part its prompts in different ways.
_WORKLOADS = {"short": (0, [32]), "mixed": (0.25, [32, 128, 768]), "long": (1, [640, 896])}
_SPREAD = 0.5
_MARGIN = 0.05
_PREDICTION_LOAD, _PREDICTION_S = 0.7, 45


async def compare_policies(model: str, requests: int) -> None:
    table, errors = [], []
    with workers(model, 1, "--kv-blocks", "4096") as flags:
        async with splitserve("router", *flags) as router, open_target(router.url) as target:
            unloaded = await unloaded_times(target)
        slo = slo_from([unloaded])
        for name, (documents, thresholds) in _WORKLOADS.items():
            trial = _Trial(flags, slo, requests, documents)
            busy_s = (
                documents * unloaded.ttft_s["document"]
                + 4 * (1 - documents) * unloaded.ttft_s["chat"]
            )
            if not (ours := await trial.goodput(name, [], 1 / busy_s, unless_it_fails=False)):
                raise SplitserveError(f"no rate of the {name} workload meets its SLOs")
            rules = {rule: ["--handoff", rule] for rule in ("always", "never")}
            for tokens in map(str, thresholds):
                rules[tokens] = ["--routing-policy", "threshold", "--handoff-min-tokens", tokens]
            bar = ours / (1 - _MARGIN)
            rates = {rule: await trial.goodput(rule, own, bar, True) for rule, own in rules.items()}
            always, never, *tuned = rates.values()
            cells = [f"{r:.2f}" if r else f"under {bar:.2f}" for r in (always, never, max(tuned))]
            table.append([name, f"{ours:.2f}", *cells])
            error = await trial.prediction_error(_PREDICTION_LOAD * ours)
            errors.append(figure(f"median error of predicted TTFT, {name}", 100 * error, "%", 1))
    limits = ", ".join(f"{kind} {ms:,.0f} ms" for kind, ms in slo.ttft_ms_by_label.items())
    title = f"Goodput by policy, requests/s (TPOT {slo.tpot_ms:.0f} ms; TTFT: {limits})"
    print_table(title, ["workload", "predictive", "always", "never", "best threshold"], table)
    print_figures("Predictions", errors)


class _Trial:
    def __init__(self, flags: list[str], slo: Slo, requests: int, documents: float) -> None:
        ttft_ms = slo.ttft_ms_by_label["document" if documents else "chat"]
        self._flags = [*flags, "--ttft-slo-ms", str(ttft_ms), "--tpot-slo-ms", str(slo.tpot_ms)]
        self._slo, self._requests = slo, requests
        self._workload = functools.partial(chats_and_documents, documents=documents, spread=_SPREAD)

    async def goodput(
        self, name: str, flags: list[str], rate: float, unless_it_fails: bool
    ) -> float:
        """0 if no rate that was tried passed."""
        print(name, file=sys.stderr)
        async with (
            splitserve("router", *self._flags, *flags) as router,
            open_target(router.url) as target,
        ):
            sweep = self._requests, rate, unless_it_fails, self._workload, _MARGIN
            return (await goodput(target, self._slo, *sweep)).passing_per_s or 0

    async def prediction_error(self, rate_per_s: float) -> float:
        planned, pauses_s = zip(
            *self._workload(round(rate_per_s * _PREDICTION_S), rate_per_s), strict=True
        )
        times_s = itertools.accumulate(pauses_s)
        requests = [replace(r, send_s=t) for r, t in zip(planned, times_s, strict=True)]
        async with (
            splitserve("router", *self._flags) as router,
            AsyncClient(router.grpc_address) as client,
        ):
            answers = await ask_all(client, requests, skip_refused=True)
        return statistics.median(
            abs(a.reply.route.predicted_ttft_ms / a.ttft_ms - 1) for a in answers
        )
