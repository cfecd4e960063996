"""What a release has stored opens, whole, in every later one.

tests/stored/v1 was written by commit b929943, serving the tiny model in it with its cluster.yaml.
Never write those files again: add a folder when a format gets a new version.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import yaml

from splitserve.client import AsyncClient
from splitserve.config import load_config
from splitserve.loadtest.load.trace_file import read_trace
from splitserve.loadtest.results import read_results
from splitserve.tools.planner.hardware import read_profile
from support.checkpoints import assert_greedy
from support.clusters import GREEDY, cluster_of

STORED = Path(__file__).parents[1] / "stored" / "v1"


def assert_holds(read, stored):
    """A later release may add fields, and must keep each stored one."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(read[key], value)
    elif isinstance(stored, list):
        for pair in zip(read, stored, strict=True):
            assert_holds(*pair)
    else:
        assert read == stored


def test_a_configuration():
    file = STORED / "cluster.yaml"
    stored = {key.replace("-", "_"): v for key, v in yaml.safe_load(file.read_text()).items()}
    assert stored.pop("version") == 1
    assert_holds(load_config({}, file, {}).model_dump(), stored)


def test_a_profile():
    file = STORED / "profile.json"
    assert_holds(read_profile(file).model_dump(mode="json"), json.loads(file.read_text()))


def test_results():
    file = STORED / "results.json"
    assert_holds(dataclasses.asdict(read_results(file)), json.loads(file.read_text()))


def test_a_recorded_trace():
    requests = read_trace(STORED / "trace.jsonl")
    lengths = [(request.prompt_tokens, request.output_tokens) for request in requests]
    assert lengths == [(100, 8), (20, 1), (127, 1), (100, 8)]
    assert [request.time_s for request in requests] == pytest.approx([0, 1.175, 2.263, 3.335])
    assert requests[0].block_ids == requests[3].block_ids != requests[2].block_ids
    assert {(request.block_tokens, request.tenant) for request in requests} == {(64, 1)}


async def test_disk_blocks_are_hits_with_the_right_kv(tmp_path):
    blocks = shutil.copytree(STORED / "blocks", tmp_path / "blocks")
    tenants = load_config({}, STORED / "cluster.yaml", {}).tenants
    prompt, options = list(range(100)), {"max_tokens": 8, "logprobs": True, **GREEDY}
    async with (
        cluster_of(STORED / "model", ["decode-0"], kv_disk_path=str(blocks), tenants=tenants) as c,
        AsyncClient(c.front.address, api_key="sample-key-1") as owner,
        AsyncClient(c.front.address, api_key="sample-key-3") as stranger,
    ):
        reloaded = await owner.generate(prompt, **options)
        computed = await stranger.generate(prompt, **options)
    assert (reloaded.usage.cached_tokens, computed.usage.cached_tokens) == (96, 0)
    assert_greedy(str(STORED / "model"), prompt, reloaded.token_ids)
    wanted = [token.logprob for token in computed.choices[0].logprobs]
    assert [token.logprob for token in reloaded.choices[0].logprobs] == pytest.approx(
        wanted, abs=1e-5
    )
