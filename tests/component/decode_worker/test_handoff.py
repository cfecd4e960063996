"""Router, prefill, transport and decode together give the tokens of transformers."""

import asyncio
import itertools

import pytest
import torch

from support.checkpoints import VARIANTS, write_checkpoint
from support.clusters import GREEDY, cluster_of, random_prompt
from support.machines import without_nixl
from support.waiting import until


def whole_blocks(tokens):
    return (tokens - 1) // 16 * 16


@pytest.mark.parametrize("variant", VARIANTS)
async def test_every_family_alone_and_batched_cold_and_warm(tmp_path, variant):
    stored = {"qwen2": torch.bfloat16, "mistral": torch.float16}.get(variant, torch.float32)
    async with cluster_of(write_checkpoint(tmp_path, variant, stored), kv_blocks=128) as cluster:
        for cold in (True, False):
            alone = await cluster.same(random_prompt(300, 0), 12)
            lengths = [17, 40, 100, 150]
            batch = await asyncio.gather(*(cluster.same(random_prompt(n, n), 12) for n in lengths))
            for reply in (alone, *batch):
                blocks = whole_blocks(reply.usage.prompt_tokens)
                assert reply.route.transferred_tokens == blocks * cold
                assert reply.usage.cached_tokens == blocks * (not cold)
                assert reply.route.prefill_worker == ("prefill-0" if cold else None)
        assert cluster.workers["decode-0"].transfers.transport.describe().startswith("ucx/")


@pytest.mark.parametrize("block_size", [1, 64])
async def test_other_block_sizes(tiny, block_size):
    async with cluster_of(tiny, block_size=block_size, kv_blocks=256) as cluster:
        reply = await cluster.same(random_prompt(130, 0))
        assert reply.route.transferred_tokens == 129 // block_size * block_size


async def test_a_pool_of_seven_blocks_with_prompts_of_four_and_three(tiny):
    async with cluster_of(tiny, kv_blocks=7) as cluster:
        await asyncio.gather(
            cluster.same(random_prompt(64, 1), 48), cluster.same(random_prompt(48, 2), 64)
        )
        await cluster.clean()


async def test_blocks_are_pulled_while_prefill_goes_on(tiny, monkeypatch):
    async with cluster_of(tiny) as cluster:
        decode, prefill = cluster.workers["decode-0"], cluster.workers["prefill-0"]
        runner, loop = prefill.engine._engine.runner, asyncio.get_running_loop()
        launch, steps = runner.launch, itertools.count()

        def launch_once_the_last_chunk_has_moved(batch):
            wanted = next(steps) * 3 * decode.transfers.block_bytes
            moved = until(
                lambda: decode.transfers.counters["transfer_bytes"] == wanted, timeout_s=20
            )
            asyncio.run_coroutine_threadsafe(moved, loop).result()
            return launch(batch)

        monkeypatch.setattr(runner, "launch", launch_once_the_last_chunk_has_moved)
        reply = await cluster.same(random_prompt(4 * 48 + 1, 0))
        assert (reply.route.transferred_tokens, next(steps)) == (4 * 48, 4)


async def test_parallel_answers_share_one_prefill_and_one_transfer(tiny):
    async with cluster_of(tiny) as cluster:
        client, prompt = cluster.front.client, random_prompt(97, 0)
        reply = await client.generate(prompt, n=4, max_tokens=8, seed=1, ignore_eos=True)
        assert len({tuple(choice.token_ids) for choice in reply.choices}) == 4
        assert (reply.route.shape, reply.usage.completion_tokens) == ("structured_or_parallel", 32)
        assert cluster.workers["decode-0"].transfers.counters["transfers"] == 1
        assert cluster.workers["decode-0"].engine.counters["step_tokens"] == 32


async def test_short_prompts_skip_the_handoff(tiny):
    async with cluster_of(tiny, handoff="auto") as cluster:
        short, long = [(await cluster.same(random_prompt(n, n), 20)).route for n in (20, 400)]
    assert (short.shape, short.prefill_worker, short.transfer_ms) == ("short", None, 0)
    assert (long.shape, long.prefill_worker) == ("long_input", "prefill-0")
    assert long.transfer_ms > 0 and long.prefill_ms > 0
    assert long.predicted_ttft_ms > 10 * short.predicted_ttft_ms > 0


async def test_without_nixl_blocks_move_over_grpc_and_the_status_says_so(tiny, monkeypatch):
    without_nixl(monkeypatch)
    async with cluster_of(tiny) as cluster:
        assert (await cluster.same(random_prompt(100, 0))).route.transferred_tokens == 96
        status = (await cluster.front.http.get("/admin/status")).json()
        assert [worker["transport"] for worker in status["workers"]] == ["grpc", "grpc"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
async def test_in_16_bits_a_handoff_changes_no_token(tiny, dtype):
    async with cluster_of(tiny, ["prefill-0", "decode-0", "colocated-0"], dtype=dtype) as cluster:
        fronts = [
            await cluster.add_router(*names)
            for names in (["prefill-0", "decode-0"], ["colocated-0"])
        ]
        prompt = random_prompt(100, 0)
        split, whole = [await f.client.generate(prompt, max_tokens=40, **GREEDY) for f in fronts]
    assert split.route.prefill_worker and split.token_ids == whole.token_ids


async def test_pools_of_different_sizes_are_all_used(tiny):
    async with cluster_of(tiny, []) as cluster:
        for name, blocks in (("prefill-0", 5), ("decode-0", 8), ("decode-1", 16)):
            await cluster.add_worker(name, kv_blocks=blocks)
        front = await cluster.add_router()
        prompts = [random_prompt(70, seed) for seed in range(2)]
        routes = [(await front.client.generate(prompt, **GREEDY)).route for prompt in prompts]
        assert {route.decode_worker for route in routes} == {"decode-0", "decode-1"}
        assert {route.prefill_worker for route in routes} == {"prefill-0"}
        await cluster.stop_worker("decode-0")
        await until(lambda: front.router.registry.max_model_len == 256)
