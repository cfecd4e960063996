"""Sends a live cluster probes of many shapes, and turns its workers' steps into a profile."""

import asyncio
import itertools
import math
import random
import secrets
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import uvloop

from splitserve.core.errors import SplitserveError
from splitserve.core.logged_step import LoggedStep
from splitserve.core.output_files import check_outputs, write_output
from splitserve.loadtest.driver import Pacing, Watch, drive
from splitserve.loadtest.load.outline import PlannedRequest, token_ids
from splitserve.loadtest.report.display import show
from splitserve.loadtest.targets.connect import open_target
from splitserve.loadtest.targets.target import Target
from splitserve.tools.planner.fit import fit_steps
from splitserve.tools.planner.hardware import FORMAT, VERSION, Hardware, StepFit
from splitserve.tools.planner.ledger import costs_table

WorkerReport = dict[str, Any]  # what /admin/steps tells of a worker
AskSteps = Callable[[dict[str, float]], dict[str, Any]]
OnProgress = Callable[[str], None]
_KIND = ("name", "device", "threads", "dtype", "quantization", "kv_cache_dtype", "token_bytes")
_SINGLE_SHARE, _GROWING_SHARE, _SINGLE_OUTPUT_TOKENS = 0.2, 0.2, 10
_LONGEST_SHARE = 0.03  # of the whole time, which one prompt may take
_SHORTEST_TOKENS, _MOST_OUTPUT_TOKENS = 8, 192
_MAX_STREAMS = 1024
_LEAST_STEPS, _COLLECT_S = 50, 8
_LEASE_MS = 3.0  # unless a hand-off is seen


def write_profile(
    url: str, api_key: str, ask_steps: AskSteps, duration_s: float, path: Path
) -> None:
    async def measure() -> tuple[Hardware, list[str]]:
        async with open_target(url, api_keys=[api_key] if api_key else []) as target:
            profiler = Profiler(target, ask_steps, lambda news: print(news, file=sys.stderr))
            return await profiler.measure(duration_s), profiler.notes

    check_outputs({}, {"--output": path})
    hardware, notes = uvloop.run(measure())
    write_output(path, f"{hardware.model_dump_json(indent=2)}\n".encode())
    show([costs_table(hardware)], [*notes, f"Saved as {path}."])


class Profiler:
    def __init__(self, target: Target, ask_steps: AskSteps, on_progress: OnProgress) -> None:
        self.notes: list[str] = []
        self._target = target
        self._ask_steps = ask_steps
        self._on_progress = on_progress
        self._after_s: dict[str, float] = {}
        self._logs: dict[str, list[LoggedStep]] = {}
        self._workers: list[WorkerReport] = []
        self._model = ""
        # The time outside steps of probes that one worker served, and of those that two did.
        self._alone_ms, self._leased_ms = list[float](), list[float]()
        self._rng = random.Random(0)
        self._document: list[int] = []  # which is cached, so long contexts cost little time

    async def measure(self, duration_s: float) -> Hardware:
        """Fits the probes of this call and of earlier ones, and no steps that ran in between."""
        await self._collect(keep=False)
        self._document = []
        before = self._workers
        first = before[0]
        room = min(worker["max_model_len"] for worker in before)
        prior = StepFit(**first["cost"]).cost()
        longest = _SHORTEST_TOKENS
        while prior.prompt_ms(0, 2 * longest, 512) < 1e3 * _LONGEST_SHARE * duration_s:
            longest *= 2
        longest = min(longest, room)
        self._on_progress("one request at a time")
        await self._singles(longest, room, _SINGLE_SHARE * duration_s)
        self._on_progress("one prompt that grows")
        await self._load(self._growing(longest, room), 1, _GROWING_SHARE * duration_s)
        slots = min(max(worker["max_num_seqs"] for worker in before) * len(before), _MAX_STREAMS)
        # The fuller the batch, the shorter its prompts, or there would be no time for answers.
        rounds = [(2, 1), (4, 1), (slots // 16, 4), (slots // 4, 16), (slots, 64)]
        round_s = (1 - _SINGLE_SHARE - _GROWING_SHARE) * duration_s / len(rounds)
        for number, (streams, divisor) in enumerate(rounds):
            self._on_progress(f"{max(streams, 2):,} at a time")
            probes = self._probes(max(longest // divisor, 2 * _SHORTEST_TOKENS), room, number < 2)
            await self._load(probes, max(streams, 2), round_s)

        if (steps := sum(map(len, self._logs.values()))) < _LEAST_STEPS:
            raise SplitserveError(f"the workers took only {steps} steps: raise --duration")
        fit = fit_steps(list(self._logs.values()), prior)
        self.notes.insert(
            0, f"Fitted to {steps:,} steps, of which half lie within {fit.error:.1%}."
        )
        if not self._alone_ms:
            self.notes.append("No probe was served alone, so request_ms is 0.")
        request_ms = max(statistics.median(self._alone_ms or [0]), 0)
        leased_ms = self._leased_ms
        lease_ms = max(statistics.median(leased_ms) - request_ms, 0) if leased_ms else _LEASE_MS
        return Hardware(
            format=FORMAT,
            version=VERSION,
            model=self._model,
            ranks=first["ranks"],
            **{name: first[name] for name in _KIND},
            pool_tokens=min(worker["pool_tokens"] for worker in before),
            step=fit.step,
            contention=fit.contention,
            request_ms=request_ms,
            lease_ms=lease_ms,
            transfer_bytes_per_s=self._transfer_bytes_per_s(),
        )

    async def _singles(self, longest: int, room: int, duration_s: float) -> None:
        end_s = time.monotonic() + duration_s
        sizes = [max(longest >> shift, _SHORTEST_TOKENS) for shift in (6, 3, 0, 5, 2, 4, 1, 3)]
        for tokens in itertools.cycle(sizes):
            if time.monotonic() > end_s:
                break
            (record,) = await drive(self._target, [_probe(tokens, _SINGLE_OUTPUT_TOKENS, room)])
            if record.error:
                raise SplitserveError(f"a probe of {tokens:,} tokens failed: {record.error}")
            logs = [log for log in await self._collect() if log]
            rest_ms = (record.ended_s - record.sent_s) * 1e3
            rest_ms -= sum(step.took_ms for log in logs for step in log)
            if sum(step.sampled_tokens for log in logs for step in log) != record.output_tokens:
                continue  # other traffic, or drafts
            if len(logs) == 1:
                self._alone_ms.append(rest_ms)
            else:
                last_chunk = min(log[-1] for log in logs).prompt_tokens
                self._leased_ms.append(rest_ms - last_chunk * self._pull_token_ms())

    async def _load(self, probes: Iterator[PlannedRequest], streams: int, time_s: float) -> None:
        watch = Watch()
        asyncio.get_running_loop().call_later(time_s, watch.stop.set)
        load = asyncio.create_task(drive(self._target, probes, Pacing(concurrency=streams), watch))
        try:
            while not load.done():  # a worker keeps only its latest steps
                await asyncio.wait([load], timeout=_COLLECT_S)
                await self._collect()
        finally:
            load.cancel()
        if errors := [record.error for record in load.result() if record.error]:
            self.notes.append(f"With {streams:,} at a time, {len(errors):,} failed: {errors[0]}")

    def _growing(self, longest: int, room: int) -> Iterator[PlannedRequest]:
        """Each prompt is the one before it and some more, as in a conversation."""
        for shift in itertools.cycle((0, 4, 0, 3)):
            tokens = max(longest >> shift, _SHORTEST_TOKENS)
            probe = _probe(tokens, 2 * _SINGLE_OUTPUT_TOKENS, room, self._document)
            yield probe
            self._document = cast(list[int], probe.prompt)

    def _probes(self, longest: int, room: int, shares: bool) -> Iterator[PlannedRequest]:
        """With `shares`, every other one begins with most of the document."""

        def up_to(most: int) -> int:
            return round(math.exp(self._rng.uniform(math.log(_SHORTEST_TOKENS), math.log(most))))

        for is_shared in itertools.cycle((shares, False)):
            shared_tokens = int(self._rng.uniform(0.5, 1) * len(self._document))
            start = self._document[:shared_tokens] if is_shared else []
            yield _probe(up_to(longest), up_to(_MOST_OUTPUT_TOKENS), room, start)

    async def _collect(self, keep: bool = True) -> list[list[LoggedStep]]:
        """Each worker's new steps."""
        reply = await asyncio.to_thread(self._ask_steps, self._after_s)
        self._model, self._workers = reply["model"], reply["workers"]
        kinds = {", ".join(str(worker[name]) for name in _KIND) for worker in self._workers}
        if len(sizes := {worker["ranks"] for worker in self._workers}) > 1:
            raise SplitserveError(
                f"the workers have {' or '.join(map(str, sorted(sizes)))} ranks, and a profile is "
                "of one size: profile a cluster of each, and give `plan` a --profile for each"
            )
        if len(kinds) != 1:
            found = "; ".join(sorted(kinds)) or "none is ready"
            raise SplitserveError(f"a profile is of workers of one kind, and there are: {found}")
        news = []
        for worker in self._workers:
            steps = [LoggedStep(*figures) for figures in worker["steps"]]
            news.append(steps)
            if keep:
                self._logs.setdefault(worker["boot_id"], []).extend(steps)
            if steps:
                self._after_s[worker["boot_id"]] = steps[-1].ended_s
        return news

    def _pull_token_ms(self) -> float:
        return float(max(worker["pull_token_ms"] for worker in self._workers))

    def _transfer_bytes_per_s(self) -> float:
        if took_s := sum(worker["transfer_s"] for worker in self._workers):
            return float(sum(worker["transfer_bytes"] for worker in self._workers) / took_s)
        self.notes.append(
            "No block has moved between workers, so the costs of a hand-off are guesses: "
            "profile a cluster with a prefill and a decode worker."
        )
        return float(1e3 * self._workers[0]["token_bytes"] / self._pull_token_ms())


def _probe(
    new_tokens: int, output_tokens: int, room: int, start: Sequence[int] = ()
) -> PlannedRequest:
    output_tokens = min(output_tokens, room // 2)
    new = token_ids(secrets.token_hex(8), min(new_tokens, room - output_tokens))
    return PlannedRequest(0, [*start[: room - output_tokens - len(new)], *new], output_tokens)
