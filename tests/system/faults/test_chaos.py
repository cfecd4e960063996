import random
import re
import subprocess
import sys

import pytest

from benchmarks.chaos.answers import of_events
from benchmarks.chaos.faults import KINDS, Fault, schedule
from benchmarks.chaos.requests import mixed_requests
from benchmarks.chaos.run import judge, report_faults
from benchmarks.chaos.traffic import Stream
from splitserve.core.errors import UnavailableError

(REQUEST,) = mixed_requests(1, random.Random(0))


def test_a_short_run_with_one_fault_of_each_kind():
    command = [sys.executable, "-m", "benchmarks.chaos", "--requests", "420", "--faults", "14"]
    result = subprocess.run(command, capture_output=True, text=True)
    if "cannot make a network namespace" in result.stderr:
        pytest.skip(result.stderr)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"\d+ requests: 0 failed, 0 differed\n[1-9]\d* resumed", result.stdout)
    for kind in KINDS:
        assert re.search(rf"{kind.name}( +[1-9]\d*){{3}}\n", result.stdout)
    assert "ended clean" in result.stdout and "Traceback" not in result.stderr


def test_a_repeated_or_missing_event_a_new_id_or_an_error_fails_the_run():
    def chunk(text, reply_id="a"):
        return {"id": reply_id, "choices": [{"index": 0, "text": text, "finish_reason": None}]}

    def passes(outcome):
        return judge(Stream(0, REQUEST, of_events(right)), Stream(0, REQUEST, outcome)) == "same"

    usage = {"id": "a", "choices": [], "usage": {"completion_tokens": 2}}
    right = [chunk("x"), chunk("y"), usage]
    assert passes(of_events([chunk("xy", "b"), usage | {"id": "b"}]))
    for wrong in (right[1:], right[:-1], [right[0], *right], [*right, usage]):
        assert not passes(of_events(wrong))
    assert not passes(of_events([chunk("x", "b"), *right[1:]]))
    assert not passes(UnavailableError())


def test_a_kind_of_fault_that_met_no_stream_fails_the_run():
    def passes(routers, reason):
        stream = Stream(0, REQUEST, routers=routers, reason=reason)
        faults = [Fault(kind, 0, None, "a", {"id": "w"}, exposed=[stream]) for kind in schedule(14)]
        return report_faults(faults)

    assert passes(["a", "b"], "resumed after w was lost")
    assert not passes(["a"], "resumed after w was lost") and not passes(["a", "b"], "")
