"""Speculation that gives no more tokens than the time it takes would have."""

from collections.abc import Iterator

from splitserve.tools.monitor.finding import Finding, Goals, some_of
from splitserve.tools.monitor.window import Window, grown_total, ratio

_MIN_TOKENS = 200
_MIN_GAIN = 1.05
_RARE, _LOW_ACCEPTANCE = 0.05, 0.3


def spec_method(settings: dict[str, str]) -> str:
    return "draft_model" if settings.get("spec_model") else settings.get("spec_method") or "none"


def useless_speculation(window: Window, _: Goals) -> Iterator[Finding]:
    """The gain is an upper bound: it takes the checking of drafts to be free."""
    groups = {w: (w.pool, spec_method(w.now.info("settings_info"))) for w in window.generators}
    for group in sorted({group for group in groups.values() if group[1] != "none"}):
        workers = [worker for worker in groups if groups[worker] == group]
        drafts = grown_total(workers, "draft_tokens_total")
        kept = grown_total(workers, "accepted_draft_tokens_sum")
        tokens = grown_total(workers, "step_tokens_total") - drafts + kept
        tokens = max(tokens * (1 - window.local_prompt_share), kept)
        drafting_s = grown_total(workers, "step_seconds_total", phase="draft")
        time_share = ratio(drafting_s, grown_total(workers, "step_seconds_total"))
        if tokens < _MIN_TOKENS or tokens * (1 - time_share) >= _MIN_GAIN * (tokens - kept):
            continue
        if drafts < _RARE * tokens:
            cause, text = "few_drafts", "the workers find almost nothing worth drafting"
            step = "Keep it only if other traffic repeats itself, or runs in smaller batches"
        elif kept < _LOW_ACCEPTANCE * drafts:
            cause, text = "rejected_drafts", "most drafts are rejected"
            step = "Choose a --spec-model that is closer to the model"
        else:
            cause, text = "slow_drafter", "drafting takes as long as it saves"
            step = "Choose a smaller --spec-model"
        yield Finding(
            "useless_speculation",
            cause,
            f"Speculation does not pay: {text}",
            [
                f"{group[1]} on {some_of(worker.id for worker in workers)}: {kept:,.0f} of "
                f"{drafts:,.0f} drafts were kept",
                f"they gave {kept / tokens:.0%} of the output, for {time_share:.0%} of step time",
            ],
            f"{step}. Otherwise set --spec-method none, with no --spec-model.",
        )
