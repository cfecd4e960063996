"""Writes a comparison and its verdict, as tables or as JSON."""

import orjson

from splitserve.loadtest.report.display import Table, show
from splitserve.tools.quality.gate import Comparison, Divergence, Retrieval, Thresholds, judge
from splitserve.tools.quality.retrieval import DEPTHS

FORMAT, VERSION = "splitserve-quality", 1


def as_json(comparison: Comparison, thresholds: Thresholds) -> str:
    """A NaN is written as null."""
    verdict, reasons = judge(comparison, thresholds)
    head = {"format": FORMAT, "version": VERSION, "verdict": verdict, "reasons": reasons}
    content = {**head, "thresholds": thresholds, **vars(comparison), "depths": DEPTHS}
    return orjson.dumps(content, option=orjson.OPT_INDENT_2).decode()


def show_tables(comparison: Comparison, thresholds: Thresholds) -> None:
    sides = [
        [side, ", ".join(f"{key}={value}" for key, value in settings.items())]
        for side, settings in comparison.settings.items()
    ]
    header = ["prompt tokens", "prompts", "tokens", "mean KL", "P99 KL", "max KL", "at line"]
    rows = [[row.lengths, *_divergence(row)] for row in comparison.by_length]
    rows.append(["all", *_divergence(comparison.overall)])
    tables = [Table("Sides", [], sides), Table("Generated tokens", [*header, "agreement"], rows)]
    notes = []
    if comparison.retrieval:
        header = ["context tokens", "baseline", "candidate", "drop"]
        tables.append(Table("Facts found", header, list(map(_retrieval, comparison.retrieval))))
        trials = comparison.retrieval[0].trials
        notes.append(f"A length has only {trials:,} trials, so one fact is {100 / trials:.2g}%.")
    verdict, reasons = judge(comparison, thresholds)
    passed = f"mean KL <= {thresholds.max_kl:g}, agreement >= {thresholds.min_agreement:g}, "
    if comparison.retrieval:
        passed += f"retrieval drop <= {thresholds.max_retrieval_drop:g}"
    else:
        passed += "retrieval not measured"
    show(tables, [*notes, *(f"{verdict.upper()}: {reason}" for reason in reasons or [passed])])


def _divergence(row: Divergence) -> list[str]:
    kls = (f"{kl:.3g}" for kl in (row.mean_kl, row.p99_kl, row.max_kl))
    counts = f"{row.prompts:,}", f"{row.tokens:,}"
    return [*counts, *kls, str(row.worst_line), f"{row.agreement:.1%}"]


def _retrieval(row: Retrieval) -> list[str]:
    found = (f"{sum(side):,} of {row.trials:,}" for side in (row.baseline, row.candidate))
    return [f"{row.context_tokens:,}", *found, f"{row.drop:.0%}"]
