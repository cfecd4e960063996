"""The checks for a CPU."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch

from splitserve.backends.checks.synthetic import Form
from splitserve.backends.cpu.host import HAS_INT8_DOT
from splitserve.backends.cpu.runner import CpuRunner
from splitserve.core.check import Check
from splitserve.tools.doctor.engine_checks import FAMILIES, check_family
from splitserve.tools.doctor.runner_checks import check_runner
from splitserve.tools.doctor.running import run_check

_PROMPT_LENGTHS = [300, 1, 15, 16, 17, 33]
_WHOLE_PROMPTS = [(1, 1), (17, 17), (70, 70)]  # as (new tokens, context length)


def run_checks() -> Iterator[Check]:
    return itertools.starmap(run_check, _list_checks().items())


def _list_checks() -> dict[str, Callable[[], None]]:
    runner = partial(check_runner, CpuRunner, [_WHOLE_PROMPTS], has_reference_layout=False)
    checks: dict[str, Callable[[], None]] = {}
    for dtype in (torch.float32, torch.bfloat16):
        checks[f"runner, {dtype}"] = partial(runner, dtype)
    for form in (Form("int8"), Form("fp8"), Form("int4")):
        precision = torch.int8 if form != Form("fp8") and HAS_INT8_DOT else None
        checks[f"runner, {form}"] = partial(runner, torch.bfloat16, form, precision=precision)
    for family in FAMILIES:
        checks[f"{family} against transformers"] = partial(
            check_family, CpuRunner, family, _PROMPT_LENGTHS, max_tokens=40, budget=100
        )
    return checks
