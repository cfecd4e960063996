"""Runs the checks for this machine's device, and prints each result as it comes."""

import json
from collections.abc import Iterator

import torch

from splitserve.core.check import Check


def check_device(as_json: bool = False) -> bool:
    """Whether no check failed."""
    has_gpu = torch.cuda.is_available()
    device = torch.cuda.get_device_name() if has_gpu else "CPU"
    if not as_json:
        print(f"{device}, torch {torch.__version__}", flush=True)
    checks = []
    for check in gpu_checks() if has_gpu else _cpu_checks():
        checks.append(check)
        if not as_json:
            print(f"{check.status:4}  {check.name}  {check.detail}".rstrip(), flush=True)
    failures = sum(check.status == "fail" for check in checks)
    if as_json:
        rows = [{"subject": device, **check._asdict()} for check in checks]
        print(json.dumps({"ok": not failures, "checks": rows}, indent=2))
    else:
        print(f"{failures} of {len(checks)} checks failed on the {device}")
    return not failures


# Each device's checks import a compiler that the other's machine may lack.


def gpu_checks() -> Iterator[Check]:
    from splitserve.backends.cuda.card import Card
    from splitserve.tools.doctor.gpu_checks import run_checks

    return run_checks(Card.current())


def _cpu_checks() -> Iterator[Check]:
    from splitserve.tools.doctor.cpu_checks import run_checks

    return run_checks()
