import re
import subprocess
import sys
from dataclasses import replace

from benchmarks.chaos.__main__ import _compare
from benchmarks.chaos.requests import Request
from splitserve.core.errors import UnavailableError
from splitserve.core.outputs import Choice, Completion, Route


def test_a_short_run_with_one_fault_of_each_kind(tiny):
    command = [sys.executable, "-m", "benchmarks.chaos", "--model", tiny]
    result = subprocess.run(
        [*command, "--requests", "270", "--faults", "9"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "kill: 1, freeze: 1, drain: 1, Redis restart: 1" in result.stdout
    cuts = "router cut: 1, worker cut: 1, peer cut: 1, Redis cut: 1, controller cut: 1"
    assert cuts in result.stdout
    assert re.search(r"[1-9]\d* to workers, [1-9]\d* to Redis, [1-9]\d* to the c", result.stdout)
    assert re.search(r"270 requests: 0 failed, 0 differed, [1-9]\d* resumed", result.stdout)
    assert "ended clean" in result.stdout and "Traceback" not in result.stderr


def test_one_wrong_token_or_one_error_fails_the_run():
    route = Route(**dict.fromkeys(Route.__dataclass_fields__, ""))
    right = Completion(
        choices=[Choice(text="a", token_ids=[1], finish_reason="stop")], usage=None, route=route
    )
    wrong = replace(right, choices=[replace(right.choices[0], token_ids=[2])])
    requests = [Request("greedy", "Go", {}, 0)]
    verdicts = [_compare(requests, [right], [seen]) for seen in (right, wrong, UnavailableError())]
    assert verdicts == [True, False, False]
