import json
import os
import signal

import psutil
import pytest

from support.processes import Server, run

PROMPTS = ["Hello", "A longer one. " * 12]


@pytest.fixture
def arguments(tiny, prompt_file):
    return ["quality", prompt_file(PROMPTS), "--model", tiny, "--config", "device=cpu"]


def test_the_same_configuration_loses_nothing_and_passes(arguments):
    done = run(*arguments, "--retrieval-contexts", 0, "--max-kl", 0, "--min-agreement", 1, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["format"], result["version"]) == ("splitserve-quality", 1)
    assert result["verdict"] == "pass"
    assert [(row["max_kl"], row["agreement"]) for row in result["by_length"]] == [(0, 1), (0, 1)]
    assert "warning: the two sides are the same" in done.stderr


def test_a_failed_gate_exits_with_1_and_a_sides_process_can_start_ranks(arguments):
    sides = ["--baseline", "tensor_parallel_size=2", "--candidate", "dtype=bfloat16"]
    done = run(*arguments, *sides, "--retrieval-contexts", 1, "--max-kl", "1e-9")
    assert done.returncode == 1, done.stderr
    assert "dtype=float32, device=cpu, tensor_parallel_size=2" in done.stdout
    assert "0 of 5" in done.stdout
    assert "FAIL: mean KL is " in done.stdout
    assert "warning: the baseline found no fact" in done.stderr


@pytest.mark.parametrize(
    ("flag", "value", "message"),
    [("--candidate", "dtpye=float32", "did you mean dtype?"), ("--min-agreement", 90, "Invalid")],
)
def test_bad_input_exits_with_2(arguments, flag, value, message):
    done = run(*arguments, flag, value)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.parametrize(("victim", "status"), [("command", 130), ("side", 2)])
def test_a_run_that_is_cut_short_does_not_pass_and_leaves_nothing(
    arguments, tmp_path, victim, status
):
    (scratch := tmp_path / "scratch").mkdir()
    with Server(*arguments, env=os.environ | {"TMPDIR": str(scratch)}) as server:
        server.wait_for("baseline: loading weights")
        assert list(scratch.glob("splitserve-quality-*"))
        (side,) = (p for p in server.family() if "--multiprocessing-fork" in p.cmdline())
        if victim == "side":
            side.kill()
            server.wait_for("error: baseline: its process ended with status -9")
        else:
            server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == status
        assert not psutil.pid_exists(side.pid)
    assert not list(scratch.glob("splitserve-quality-*"))
