"""`splitserve up` on a GPU, with blocks moving from device memory to device memory."""

import asyncio

import pytest
import torch

from splitserve.client import AsyncClient
from support.checkpoints import assert_greedy
from support.clusters import GREEDY, random_prompt
from support.processes import FREE_PORTS, Server

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("transport", ["ucx", "grpc"])
async def test_handoffs_under_preemption_give_the_tokens_of_transformers(tiny, transport):
    settings = ["--model", tiny, "--device", "cuda", "--handoff", "always", "--kv-blocks", 64]
    settings += ["--transport", transport, "--max-num-batched-tokens", 64, "--max-num-seqs", 8]
    settings += ["--dtype", "float32"]
    prompts = [random_prompt(length, length) for length in range(17, 400, 16)]
    with Server("up", *settings, *FREE_PORTS) as up:
        async with AsyncClient(up.wait_until_up().address) as client:
            asked = [client.generate(prompt, max_tokens=100, **GREEDY) for prompt in prompts]
            replies = await asyncio.gather(*asked)
        assert up.workers()["worker-1"]["transport"].startswith(transport)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.route.transferred_tokens == len(prompt) - 1, reply.route.reason
        assert_greedy(tiny, prompt, reply.token_ids)
