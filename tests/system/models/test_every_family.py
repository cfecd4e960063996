"""Every family through `splitserve up`, from a prefill worker of 1 rank to a decode worker of 2.

A cluster takes long to start. By default one family runs for each kind of layer, and
`ALL_FAMILIES=1` runs them all. `tests/component/models/test_served_families.py` always does.
"""

import os
import signal

import httpx
import pytest

from splitserve.client import AsyncClient
from support.families import FAMILIES, write_family
from support.family_trials import SETTINGS, Trials
from support.processes import FREE_PORTS, Server

USUAL = ["deepseek_v3", "glm_moe_dsa", "qwen3_5_moe", "nemotron_h_moe", "kimi_linear"]
USUAL += ["deepseek_v4", "llama4", "gpt_oss", "gemma4"]


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_family_gives_the_tokens_of_transformers_whatever_befalls_it(tmp_path, family):
    if family not in USUAL and not os.environ.get("ALL_FAMILIES"):
        pytest.skip("set ALL_FAMILIES=1")
    model = str(write_family(tmp_path, family))
    settings = SETTINGS | {"model": model, "decode_tensor_parallel_size": 2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    with Server("up", *flags, *FREE_PORTS) as up:
        up.wait_until_up()
        (decode,) = (worker for worker in up.workers().values() if worker["role"] == "decode")
        http = httpx.AsyncClient(base_url=up.url, timeout=60, trust_env=False, verify=False)
        async with AsyncClient(up.address) as client, http:
            trials = Trials(model, client, http)
            await trials.cold_and_warm()
            await trials.speculation()
            await trials.preemption()
            await trials.no_fill_failed()
            assert "Traceback" not in up.output
            await trials.lost_decode_worker(lambda: os.kill(decode["pid"], signal.SIGKILL))
