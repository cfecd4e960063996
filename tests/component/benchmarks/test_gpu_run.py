"""All of the GPU benchmark that can run without a GPU, since it is seldom run with one."""

import json
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

pytest.importorskip("triton")

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import engine, isolation
from benchmarks.gpu.handoff import handoff_results
from benchmarks.gpu.results import Measured, table_rows
from benchmarks.gpu.timing import CardLimits
from splitserve.backends.checks.synthetic import small_spec
from splitserve.backends.cpu.runner import CpuRunner
from splitserve.core.check import Check
from support import troubled_work
from support.engines import make_engine
from support.waiting import until


def test_the_run_goes_on_after_failures_and_keeps_every_result(monkeypatch, tmp_path, capsys):
    names = ["raises", "crashes", "passes"]
    monkeypatch.setattr(command, "PARTS", {name: getattr(troubled_work, name) for name in names})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A card")
    monkeypatch.setattr(command, "signal", mock.Mock())
    monkeypatch.setattr(sys, "argv", ["gpu", "--out", str(tmp_path / "results")])
    assert command.main() == 1
    lines = [json.loads(line) for line in (tmp_path / "results").read_text().splitlines()]
    assert [(line["part"], line["status"], line["detail"]) for line in lines] == [
        ("raises", "ok", ""),
        ("raises", "fail", "ValueError('wrong')"),
        ("crashes", "ok", ""),
        ("crashes", "fail", "its process ended with status -9"),
        ("passes", "ok", ""),
    ]
    assert "| checks that passed | 3 |" in capsys.readouterr().out


async def test_a_hung_part_is_ended_with_its_children_and_leaves_time_for_the_next(monkeypatch):
    clock = mock.Mock(**{"monotonic.return_value": 0})
    monkeypatch.setattr(isolation, "time", clock)
    results = isolation.run_parts({"a": troubled_work.hangs, "b": troubled_work.passes}, 400)
    child = psutil.Process(int(next(results)[1].detail))
    clock.monotonic.return_value = 201
    (_, stopped), (_, after) = results
    assert stopped.status == "warn" and stopped.detail.startswith("stopped after 200 s")
    assert after.status == "ok"
    await until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)


def test_the_table_judges_targets_and_compares_fp8_with_bfloat16(tiny):
    ceilings, prefills = CardLimits(1e9, 1e9), []
    for setup, ms in ((engine.DENSE, 120), (engine.FP8, 100)):
        setup = engine.EngineSetup(setup.name, small_spec(), setup.form)
        prefill = engine.prefill(make_engine(CpuRunner, Path(tiny)), ceilings, setup, 8)
        prefills.append(Measured(prefill.name.replace("8 tokens", "4,096 tokens"), ms, "ms"))
    rate = Measured("one stream", 15_001, "tokens/s", "a goal", 1.0, 1)
    rows = table_rows([*prefills, rate, Check("a", "ok", ""), Check("b", "fail", "x |\ny")])
    assert rows[:2] == [["checks that passed", "1", "", "", ""], ["b", "fail", "x / y", "", ""]]
    assert rows[2][1:] == ["100 ms", "bfloat16, 120 ms", "1.20", "1.50, missed"]
    assert rows[-1] == ["one stream", "15,001 tokens/s", "a goal", "1.00", "1.00, met"]


async def test_two_workers_hand_off_and_agree():
    shape = {"num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 32}
    check, rate = await handoff_results("cpu", 64, shape)
    assert check == Check("hand-off of 64 tokens over gRPC", "ok", "")
    assert rate.unit == "GB/s"
