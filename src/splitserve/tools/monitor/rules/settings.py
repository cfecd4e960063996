"""Workers that should be alike and are not, and speculation that does not pay for its time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from splitserve.tools.monitor.finding import Finding, Goals, some_of
from splitserve.tools.monitor.window import Window, WorkerWindow, grown_total, ratio

_SHOWN_CHARACTERS = 60
_RESTART = (
    "Start the odd ones as the rest: give every part one --config file, and look for SPLITSERVE_* "
    "variables on their machines. `splitserve drain WORKER` has a controller replace one."
)
_MIN_TOKENS = 200
_MIN_GAIN = 1.05
_RARE, _LOW_ACCEPTANCE = 0.05, 0.3


def differing_workers(window: Window, _: Goals) -> Iterator[Finding]:
    def finding(cause: str, text: str, evidence: list[str], step: str = _RESTART) -> Finding:
        return Finding("workers_differ", cause, f"Workers differ: {text}", evidence, step)

    ready = [w for w in window.ready if w.now.info("info").get("track") != "canary"]
    if refused := [worker.id for worker in window.workers if worker.state == "mismatched"]:
        fact = f"the tokenizer or cluster_secret of {some_of(refused)} is not the router's"
        yield finding("mismatched", "the router cannot use some", [fact])
    if evidence := _differences({worker: _for_sharing(worker) for worker in ready}):
        yield finding("fingerprint", "they cannot share KV blocks", evidence)
    releases = {w: {"release": w.now.info("settings_info").get("release", "")} for w in ready}
    if evidence := _differences(releases):
        step = "Finish the upgrade. `splitserve drain WORKER` has a controller replace one."
        yield finding("release", "they run different releases", evidence, step)
    groups = defaultdict[tuple[str, str], list[WorkerWindow]](list)
    for worker in ready:
        groups[worker.role, worker.pool].append(worker)
    if evidence := [line for group in groups.values() for line in _differences(_tuning(group))]:
        yield finding("settings", "some of one role are set up unlike the rest", evidence)


def _for_sharing(worker: WorkerWindow) -> dict[str, str]:
    return worker.now.info("fingerprint_info") | {"transport": worker.transport.partition("/")[0]}


def _tuning(workers: list[WorkerWindow]) -> dict[WorkerWindow, dict[str, str]]:
    """Each worker's settings, less those that have no effect or lead to the same limit."""
    limits = {w: w.now.by("limit", "name") | {"kv_blocks": w.blocks} for w in workers}
    same = {name for name, value in limits[workers[0]].items() if _all_have(limits, name, value)}
    tunings = {}
    for worker in workers:
        settings = worker.now.info("settings_info")
        settings["spec_method"] = method = spec_method(settings)
        left_out = {"release", "transport", *same}
        if method == "none" or worker.role == "prefill":
            left_out |= {"spec_model", "spec_tokens"}
        if worker.role == "prefill":
            left_out.add("spec_method")
        tunings[worker] = {name: settings[name] for name in settings.keys() - left_out}
    return tunings


def _all_have(limits: Mapping[WorkerWindow, dict[str, float]], name: str, value: float) -> bool:
    return all(own.get(name) == value for own in limits.values())


def _differences(values: Mapping[WorkerWindow, dict[str, str]]) -> list[str]:
    holders = defaultdict[str, dict[str, list[str]]](dict)
    for worker, own in values.items():
        for name, value in own.items():
            holders[name].setdefault(value, []).append(worker.id)
    return [
        f"{name} is "
        + "; ".join(
            f"{value[:_SHOWN_CHARACTERS] or 'unset'} on {some_of(ids)}"
            for value, ids in by_value.items()
        )
        for name, by_value in sorted(holders.items())
        if len(by_value) > 1
    ]


def spec_method(settings: dict[str, str]) -> str:
    return settings.get("spec_method") or ("draft_model" if settings.get("spec_model") else "none")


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
