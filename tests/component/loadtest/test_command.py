import asyncio
import json
import re
import signal
import socket

import pytest
from typer.testing import CliRunner

from splitserve.cli import app
from splitserve.core.errors import SplitserveError
from support.processes import COMMAND
from support.waiting import until

SHORT = ["--rate", 100, "--duration", 0.2, "--length-scale", 0.1]


async def start(*arguments):
    pipe, command = asyncio.subprocess.PIPE, [*COMMAND, "loadtest", *map(str, arguments)]
    return await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)


async def finish(process):
    output = b"".join(await process.communicate()).decode()
    assert "Traceback" not in output, output
    return process.returncode, output


def refusal(*arguments):
    error = CliRunner().invoke(app, ["loadtest", *map(str, arguments)]).exception
    assert isinstance(error, SplitserveError) and "\n" not in str(error), error
    return str(error)


async def test_saved_results_can_fail_a_later_run(mock, tmp_path):
    saved, page = tmp_path / "saved.json", tmp_path / "page.html"
    mock.card["id"] = "<script>mock"
    outputs = ["--json", saved, "--html", page, "--api-key", "hush-hush"]
    status, output = await finish(await start(mock.url, *SHORT, *outputs))
    assert status == 0 and "goodput" in output and "generated the load" in output
    assert "hush-hush" not in output + saved.read_text() + page.read_text()
    assert "<svg" in page.read_text()
    assert not re.search(r'<script|src=|href="(?!data:)|url\(', page.read_text())

    async def failing(body):
        if len(mock.bodies) % 2:
            yield {"error": "no room"}
        async for event in mock.whole(body):
            yield event

    mock.script = failing
    status, output = await finish(await start(mock.url, *SHORT, "--baseline", saved))
    assert status == 1 and re.search("FAILED against the baseline: .*error_rate", output)

    again = [mock.url, *SHORT, "--baseline", saved]
    assert "seed is 0 there and 1 here" in refusal(*again, "--seed", 1)
    assert "would overwrite" in refusal(*again, "--json", saved)
    content = json.loads(saved.read_text())
    for change, message in [
        ({"version": 2}, "reads version 1"),
        ({"interrupted": True}, "interrupted"),
        ({"runs": []}, "no request succeeded"),
        ({"runs": 3}, "runs"),
    ]:
        saved.write_text(json.dumps(content | change))
        assert message in refusal(*again)


async def test_the_slo_flags_are_spelt_as_elsewhere_or_as_scripts_have_them(mock, tmp_path):
    saved = tmp_path / "saved.json"
    flags = ["--ttft-slo-ms", 9000, "--slo-tpot-ms", 800, "--json", saved]
    assert (await finish(await start(mock.url, *SHORT, *flags)))[0] == 0
    assert json.loads(saved.read_text())["slo"].items() >= {("ttft_ms", 9000), ("tpot_ms", 800)}
    flags = ["--slo-ttft-ms", 9000, "--tpot-slo-ms", 700, "--baseline", saved]
    assert refusal(mock.url, *SHORT, *flags).endswith(": slo.tpot_ms is 800.0 there and 700.0 here")


async def test_the_clusters_key_is_the_default(mock, monkeypatch):
    monkeypatch.setenv("SPLITSERVE_API_KEY", "cluster")
    assert (await finish(await start(mock.url, *SHORT)))[0] == 0
    assert set(mock.keys) == {"Bearer cluster"}
    mock.keys.clear()
    monkeypatch.setenv("LOADTEST_API_KEY", "own")
    assert (await finish(await start(mock.url, *SHORT)))[0] == 0
    assert set(mock.keys) == {"Bearer own"}


async def test_a_peer_never_gets_the_clusters_key(start_mock, monkeypatch):
    ours, peer = await start_mock(), await start_mock()
    ours.metrics = "# TYPE splitserve_requests_total counter\n"
    peer.metrics = '# TYPE vllm:requests counter\nvllm:requests{model="splitserve_x"} 1\n'
    monkeypatch.setenv("SPLITSERVE_API_KEY", "cluster")
    assert (await finish(await start(ours.url, peer.url, *SHORT, "--rounds", 3)))[0] == 0
    assert (set(ours.keys), set(peer.keys)) == ({"Bearer cluster"}, {None})


async def test_a_whole_sharegpt_file_is_sent_with_its_later_turns(mock, tmp_path):
    async def any_prompt(body):
        async for event in mock.whole({"prompt": []} | body):
            yield event

    turn = [{"from": "human", "value": "four" * 6}, {"from": "gpt", "value": "four" * 3}]
    (trace := tmp_path / "sharegpt.json").write_text(
        json.dumps([{"conversations": turn}, {"conversations": turn * 2}])
    )
    mock.script = any_prompt
    status, output = await finish(await start(mock.url, "--trace", trace, "--rate", 50))
    assert status == 0 and "Poisson, at 50/s" in output and "lengths estimated" in output
    sent = [(len(b.get("messages", ())), len(b.get("prompt", ()))) for b in mock.bodies]
    assert sorted(sent) == [(0, 6), (1, 0), (3, 0)]
    assert {body["max_tokens"] for body in mock.bodies} == {3}


async def test_ctrl_c_keeps_what_was_measured(mock, tmp_path):
    saved = tmp_path / "saved.json"
    flags = ["--concurrency", 1, "--duration", 600, "--warmup", 0, "--json", saved]
    process = await start(mock.url, *flags)
    try:
        await until(lambda: len(mock.bodies) > 3)
    finally:
        process.send_signal(signal.SIGINT)
    status, output = await finish(process)
    results = json.loads(saved.read_text())
    assert status == 130 and "Interrupted" in output
    assert results["interrupted"] and results["runs"][0]["summary"]["requests"] >= 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rate", "nan"], "--rate is nan"),
        (["--rate", 0], "--rate is 0"),
        (["--workload", "shrot"], "no kind 'shrot'"),
        (["--workload", "short:x"], "weight"),
        (["--concurrency", 2, "--rate", 1], "takes no --rate"),
        (["--sweep"], "--ttft-slo-ms"),
        (["--tpot-slo-ms", 0], "--tpot-slo-ms is 0"),
        (["--trace-time-unit", "s"], "--trace-time-unit needs --trace"),
        (["--warmup", 60], "--warmup"),
        (["--trace", "absent.csv"], "cannot read the trace"),
        (["--json", "absent/results.json"], "cannot write --json"),
        (["--html", "."], "cannot write --html"),
    ],
)
def test_bad_input_gets_one_line_before_anything_is_sent(flags, message):
    assert message in refusal("--dry-run", *flags)


@pytest.mark.parametrize("scheme", ["http", "grpc"])
async def test_a_server_that_is_down_gets_one_line(scheme):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        status, output = await finish(
            await start(f"{scheme}://127.0.0.1:{unheard.getsockname()[1]}")
        )
    assert status == 1 and re.fullmatch("error: no server answers .*\n", output)
