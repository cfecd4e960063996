"""The cluster's features, on real models that keep a window, a latent or a recurrent state."""

import asyncio
import functools
import threading

import pytest

from splitserve.core.block_hash import extend_hashes
from splitserve.core.errors import StartupError
from splitserve.rpc.role_call import change_role
from support.checkpoints import assert_greedy, assert_logprobs, write_checkpoint
from support.clusters import GREEDY, cluster_of, hit_tokens, random_prompt
from support.families import write_family
from support.waiting import until

# A window alone on the tuned path, windows beside full layers, and a latent beside a state.
KINDS = pytest.mark.parametrize("name", ["mistral-window", "gpt_oss", "kimi_linear"])
PROMPT = random_prompt(200, "first turn")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def written(name):
        write = write_checkpoint if name == "mistral-window" else write_family
        return write(tmp_path_factory.mktemp(name), name)

    return written


async def holding(cluster, name, tokens):
    connection = cluster.front.router.registry.connections[cluster.addresses[name]]
    chain, boot_id = extend_hashes([], connection.root, tokens, 16), connection.info.boot_id
    found = await cluster.front.router.dispatcher._directory.holdings(chain, [boot_id])
    return found and found.get(boot_id)


async def listed(cluster, name, tokens, **expected):
    async def agrees():
        found = await holding(cluster, name, tokens)
        return found and expected.items() <= found._asdict().items()

    await until(agrees)


@pytest.mark.parametrize(
    ("name", "moved_bytes"),
    [
        ("deepseek_v3", 192 * 2 * (32 + 8) * 4),  # tokens, layers, latent and RoPE key, float32
        ("mistral-window", 32 * 2 * 2 * 2 * 16 * 4),  # the two blocks under a window of 24
        ("gpt_oss", (192 * 1 + 32 * 2) * 2 * 2 * 16 * 4),  # one full layer, and two windowed
    ],
)
async def test_a_hand_off_moves_only_the_latent_or_the_window(model, name, moved_bytes):
    async with cluster_of(model(name)) as cluster:
        assert (await cluster.same(PROMPT)).route.transferred_tokens == 192
        assert cluster.workers["decode-0"].transfers.counters["transfer_bytes"] == moved_bytes


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5", "nemotron_h"])
async def test_a_second_turn_reuses_the_first_on_any_worker(model, redis_server, name):
    workers = "prefill-0", "decode-0"
    async with cluster_of(model(name), workers, redis_url=redis_server.url) as cluster:
        first = [*PROMPT, *(await cluster.same(PROMPT, 100)).token_ids]
        await listed(cluster, "decode-0", first, blocks=18)
        await listed(cluster, "prefill-0", first, blocks=12)
        await listed(cluster, "prefill-0", first[:160], blocks=8)  # an interval's snapshot

        second = await cluster.same([*first, *random_prompt(40, "here")])
        assert second.usage.cached_tokens == 288 >= 0.9 * len(first)

        await cluster.add_worker("decode-1")
        await change_role(
            cluster.workers["decode-0"].transfers.channels,
            cluster.addresses["decode-0"],
            "prefill",
            60,
        )
        await cluster.stop_worker("prefill-0")
        cluster.front = await cluster.add_router()
        elsewhere = await cluster.same([*first, *random_prompt(40, "there")])
        assert (elsewhere.route.decode_worker, elsewhere.usage.cached_tokens) == ("decode-1", 288)
        await cluster.clean()


@KINDS
async def test_answers_fork_and_a_prompt_is_scored_across_a_hand_off(model, name):
    async with cluster_of(model(name)) as cluster:
        body = {"prompt": PROMPT, "max_tokens": 20, "n": 3, "return_token_ids": True} | GREEDY
        reply = (await cluster.front.http.post("/v1/completions", json=body)).json()
        assert len(reply["choices"]) == 3
        for choice in reply["choices"]:
            assert_greedy(cluster.config.model, PROMPT, choice["token_ids"])
        assert cluster.workers["decode-0"].engine.counters["step_tokens"] == 3 * (8 + 19)
        scored = await cluster.front.client.generate(
            PROMPT, max_tokens=1, prompt_logprobs=2, **GREEDY
        )
        assert_logprobs(cluster.config.model, PROMPT[:1], scored.choices[0].prompt_logprobs[1:], 2)
        await cluster.clean()


@KINDS
async def test_a_drained_stream_takes_its_cache_along(model, name):
    async with cluster_of(model(name), ["decode-0", "decode-1"]) as cluster:
        permits = threading.Semaphore(60)
        for worker in cluster.workers.values():
            runner = worker.engine._engine.runner
            runner.launch = lambda batch, launch=runner.launch: (permits.acquire(), launch(batch))
        stream = asyncio.create_task(cluster.same(PROMPT, 200))
        await until(lambda: any(w.engine.counters["steps"] == 60 for w in cluster.workers.values()))
        staying, leaving = sorted(
            cluster.workers.values(), key=lambda worker: worker.engine.running
        )
        leaving.draining.set()
        connections = cluster.front.router.registry.connections.values()
        await until(lambda: any(connection.draining for connection in connections))
        # One step at a time, through the early copy and then the move.
        await until(lambda: permits.release() or staying.transfers.counters["transfers"] == 2)
        permits.release(1000)
        assert "moved from" in (await stream).route.reason
        assert not staying.transfers.counters["transfer_failures"]
        counters = staying.engine.counters
        assert counters["step_tokens"] < counters["steps"] + 2 * 16  # so no prompt was computed
        await cluster.idle()


@KINDS
async def test_a_snapshot_comes_back_from_disk_after_a_restart_on_other_ranks(
    model, redis_server, tmp_path, name
):
    settings = {"kv_disk_path": str(tmp_path), "kv_blocks": 16, "redis_url": redis_server.url}
    async with cluster_of(model(name), ["decode-0"], **settings) as cluster:
        worker = cluster.workers["decode-0"]
        chain, (tier,) = worker.engine.hash_prefix(PROMPT, ""), worker.transfers.tiers.tiers
        await cluster.same(PROMPT, 1)
        for turn in range(50):
            depth = worker.engine.layout.resume_depth(chain, tier.entries.__contains__)
            if depth == 12 and tier.entries.keys() >= set(chain):
                break
            await cluster.same(random_prompt(17, turn), 1)
        await cluster.stop_worker("decode-0")
        await cluster.add_worker("decode-1", tensor_parallel_size=2)
        cluster.front = await cluster.add_router("decode-1")
        await listed(cluster, "decode-1", PROMPT, blocks=12, tier=2)
        assert (await cluster.same(PROMPT, 20)).usage.cached_tokens == 192
        assert (await hit_tokens(cluster.front, "tier"))["disk",] == 192
        await cluster.clean()


@KINDS
async def test_a_snapshot_comes_back_from_host_memory(model, name):
    async with cluster_of(model(name), kv_offloading_size=0.05, kv_blocks=16) as cluster:
        engines = [worker.engine for worker in cluster.workers.values()]
        chain = engines[0].hash_prefix(PROMPT, "")
        await cluster.same(PROMPT, 1)
        for turn in range(200):
            if not any(engine.count_cached(chain) for engine in engines):
                break
            await cluster.same(random_prompt(17, turn), 1)
        assert not any(engine.count_cached(chain) for engine in engines)
        assert (await cluster.same(PROMPT, 20)).usage.cached_tokens == 192
        assert (await hit_tokens(cluster.front, "tier"))["host",] == 192
        await cluster.clean()


@KINDS
async def test_a_stream_and_its_cache_outlast_a_change_of_role(model, name):
    async with cluster_of(model(name), ["decode-0"]) as cluster:
        worker, permits = cluster.workers["decode-0"], threading.Semaphore(30)
        runner = worker.engine._engine.runner
        runner.launch = lambda batch, launch=runner.launch: (permits.acquire(), launch(batch))
        stream = asyncio.create_task(cluster.same(PROMPT, 100))
        await until(lambda: worker.engine.counters["steps"] == 30)
        await change_role(worker.transfers.channels, cluster.addresses["decode-0"], "prefill", 60)
        permits.release(1000)
        first = [*PROMPT, *(await stream).token_ids]
        await cluster.add_worker("decode-1")
        cluster.front = await cluster.add_router()
        second = await cluster.same([*first, *random_prompt(40, "next")])
        assert (second.route.prefill_worker, second.usage.cached_tokens) == ("decode-0", 288)
        await cluster.clean()


@pytest.mark.parametrize("window", [24, 100, None])
async def test_a_draft_model_guesses_for_a_target_that_frees_its_window(model, tmp_path, window):
    draft = write_checkpoint(tmp_path, "mistral-window", sliding_window=window)  # the same weights
    async with cluster_of(model("mistral-window"), spec_model=str(draft)) as cluster:
        speculator = cluster.workers["decode-0"].engine.speculator
        speculator.drafter.cost_ms = lambda sequences: 0
        await cluster.same(PROMPT, 150)
        assert sum(speculator.kept_counts[1:])
        await cluster.clean()


@pytest.mark.parametrize(
    ("draft", "problem"),
    [("deepseek_v3", "further back than the 24 tokens"), ("gpt_oss", "full and window cache")],
)
async def test_a_draft_model_that_cannot_share_the_window_is_refused(model, draft, problem):
    with pytest.raises(StartupError, match=problem):
        async with cluster_of(model("mistral-window"), spec_model=str(model(draft))):
            pass
