import json

import pytest
import torch
from typer.testing import CliRunner

from splitserve.backends.cpu.runner import CpuRunner
from splitserve.cli import app


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_the_cpu_kernels_pass_with_no_cluster():
    result = CliRunner().invoke(app, ["doctor", "--device"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert "ok    qwen3_moe against transformers" in result.stdout
    assert result.stdout.endswith("0 of 11 checks failed on the CPU\n")


def test_wrong_logits_fail_their_checks(monkeypatch):
    logits = CpuRunner.logits
    monkeypatch.setattr(CpuRunner, "logits", lambda *arguments: 1.1 * logits(*arguments))
    monkeypatch.setattr("splitserve.tools.doctor.cpu_checks.FAMILIES", {})
    result = CliRunner().invoke(app, ["doctor", "--device", "--json"], catch_exceptions=False)
    report = json.loads(result.stdout)
    assert result.exit_code == 1 and not report["ok"]
    assert ["relative error" in check["detail"] for check in report["checks"]] == [True] * 5
