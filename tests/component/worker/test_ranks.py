"""Workers of several processes give the same tokens, whatever sizes the blocks pass between."""

import asyncio
import contextlib
import functools
import subprocess
import sys
from array import array
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from splitserve.backends.cpu.runner import CpuRunner
from splitserve.config import Config
from splitserve.core.costs import StepCost
from splitserve.core.errors import SplitserveError, StartupError
from splitserve.engine.batch import greedy_sampling
from splitserve.engine.batch_builder import build_batch
from splitserve.engine.sequence import Sequence
from splitserve.engine.step import SchedulerOutput
from splitserve.kv_transfer.transport import TransferError
from splitserve.router.api.admin.step_logs import gather_steps
from splitserve.worker.loading import load_engine
from splitserve.worker.ranks.group import join, socket_path
from splitserve.worker.slot import WorkerSlot
from support import clusters
from support.checkpoints import REAL_MODEL, assert_greedy, write_checkpoint
from support.clusters import DEFAULTS, GREEDY, hit_tokens, random_prompt
from support.draft_heads import assert_all_right, guesses, write_eagle3, write_with_mtp
from support.engines import generate
from support.processes import still_running
from support.real_clusters import fork_rank
from support.waiting import until

cluster_of = functools.partial(clusters.cluster_of, start_rank=fork_rank)


async def add_workers(cluster, *names, **settings):
    """A name ends in its number of ranks."""
    for name in names:
        await cluster.add_worker(name, tensor_parallel_size=int(name[-1]), **settings)


def load(model, ranks, start_rank=fork_rank, **settings):
    config = Config(model=str(model), **DEFAULTS | settings)
    assignment = WorkerSlot(id="w", role="colocated", ranks=ranks, neighbours=2)
    return load_engine(config, assignment, lambda _: None, functools.partial(start_rank, config))


@pytest.mark.parametrize(
    "variant", ["qwen2", "mixtral", "qwen3-moe", "mistral-window", "qwen2-window"]
)
async def test_a_hand_off_between_sizes_gives_the_tokens_of_transformers(tmp_path, variant):
    """But for qwen2, 4 ranks are more than there are KV heads."""
    async with cluster_of(write_checkpoint(tmp_path, variant), []) as cluster:
        await add_workers(cluster, "prefill-1", "prefill-2", "decode-1", "decode-2", "decode-4")
        assert len({str(sorted(h.info.fingerprint.items())) for h in cluster.workers.values()}) == 1
        for source, reader in (1, 2), (2, 1), (2, 4):
            front = await cluster.add_router(f"prefill-{source}", f"decode-{reader}")
            prompts = [random_prompt(length, f"{source}{reader}{length}") for length in (33, 120)]
            replies = await asyncio.gather(*(cluster.same(p, 12, front) for p in prompts))
            assert [reply.route.transferred_tokens for reply in replies] == [32, 112]
        await cluster.idle()


def test_the_real_model_on_three_ranks_gives_the_tokens_of_transformers():
    loaded = load(REAL_MODEL, 3, max_model_len=64, max_num_batched_tokens=16)
    try:
        assert loaded.pool.shape[1] == 1  # of its three KV heads
        prompts = [[504, 3575, 282, 4649, 314], random_prompt(40, 0)]
        outputs = generate(loaded.engine, prompts, max_tokens=12, temperature=0)
    finally:
        loaded.engine.close()
    for prompt, tokens in zip(prompts, outputs, strict=True):
        assert len(tokens) == 12
        assert_greedy(REAL_MODEL, prompt, tokens)


@pytest.mark.parametrize("transport", ["ucx", "grpc"])
async def test_8_bit_blocks_cross_sizes_with_their_scales_and_doctor_reads_them(tiny, transport):
    settings = {"kv_cache_dtype": "int8", "transport": transport, "cluster_secret": "s"}
    async with cluster_of(tiny, [], **settings) as cluster:
        await add_workers(cluster, "colocated-1", "prefill-4", "decode-2")
        alone = await cluster.add_router("colocated-1")
        split = await cluster.add_router("prefill-4", "decode-2")
        prompt = random_prompt(70, 0)
        expected = await alone.client.generate(prompt, max_tokens=12, **GREEDY)
        reply = await split.client.generate(prompt, max_tokens=12, **GREEDY)
        assert (reply.route.transferred_tokens, reply.token_ids) == (64, expected.token_ids)
        block_bytes = 2 * 2 * 2 * 16 * (16 + 4)  # heads, layers, K and V, tokens, values and scale
        assert cluster.workers["decode-2"].transfers.counters["transfer_bytes"] == 4 * block_bytes

        checks = (await split.http.post("/admin/doctor")).json()["checks"]
        pairs = [row for row in checks if row["name"] == "pair"]
        assert [row["transport"].partition("/")[0] for row in pairs] == [transport] * 2
        described = await gather_steps(split.router.registry, {})
        assert {(w["ranks"], w["kv_cache_dtype"], 16 * w["token_bytes"]) for w in described} == {
            (ranks, "int8", block_bytes) for ranks in (2, 4)
        }
        for name in "prefill-4", "decode-2":
            info = cluster.workers[name].info
            assert info.settings["tensor_parallel_size"] == name[-1]
            for pid in info.rank_pids[1:]:
                hosts = {c.laddr.ip for c in psutil.Process(pid).net_connections()}
                assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}


async def test_neither_a_step_nor_a_read_has_ended_while_a_rank_may_still_write(tiny):
    async with cluster_of(tiny, []) as cluster:
        await add_workers(cluster, "prefill-1", "decode-2")
        source, host = cluster.workers.values()
        runner, other = host.engine._engine.runner, psutil.Process(host.info.rank_pids[1])
        runner.launch(
            build_batch(
                SchedulerOutput([(Sequence([1], 1, None, blocks=array("i", [0])), 0, 1, 0)]), 16
            )
        )
        wait = runner.sample(greedy_sampling(0))
        other.suspend()
        await until(lambda: other.status() == psutil.STATUS_STOPPED)
        step = asyncio.create_task(asyncio.to_thread(wait))
        own_part = asyncio.Event()
        host.transfers.transport._own.on_read = lambda _: own_part.set()
        read = asyncio.create_task(
            host.transfers.transport.read(
                host.engine.layout.groups[0], source.transfers.transport.endpoint, [0], [1]
            )
        )
        await own_part.wait()
        assert not (await asyncio.wait([step, read], timeout=0.2))[0]
        other.kill()
        for pending, error in (step, SplitserveError), (read, TransferError):
            with pytest.raises(error, match="its rank 1 ended"):
                await pending


def test_the_rank_with_the_least_memory_sizes_every_pool(tiny, monkeypatch):
    """The first claims room for any pool, and the others have what the machine has."""
    monkeypatch.setattr(CpuRunner, "spare_bytes", lambda _: 2**60)
    with pytest.raises(StartupError, match="the KV pool is too small"):
        load(tiny, 2, kv_blocks=2**40)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
async def test_blocks_on_disk_open_at_another_size(tiny, tmp_path, kv_cache_dtype):
    settings = {"kv_blocks": 8, "kv_disk_path": str(tmp_path), "kv_cache_dtype": kv_cache_dtype}
    prompt = random_prompt(100, 0)

    async def answer(name):
        await add_workers(cluster, name)
        front, (tier,) = await cluster.add_router(), cluster.workers[name].transfers.tiers.tiers
        reply = await front.client.generate(prompt, max_tokens=20, **GREEDY)
        await until(lambda: len(tier.entries) >= 5)  # a full pool's blocks are written early
        from_disk = (await hit_tokens(front, "tier"))["disk",]
        await front.stop()
        await cluster.stop_worker(name)
        return reply.token_ids, from_disk

    async with cluster_of(tiny, [], **settings) as cluster:
        computed, _ = await answer("colocated-2")
        for name in "colocated-1", "colocated-4":
            tokens, from_disk = await answer(name)
            assert tokens == computed and from_disk >= 80


async def test_an_evicted_prefix_returns_from_host_memory_and_is_lent_on(tiny):
    async with cluster_of(tiny, [], kv_blocks=8, kv_offloading_size=0.01) as cluster:
        await add_workers(cluster, "prefill-4", "decode-1")
        alone, split = await cluster.add_router("prefill-4"), await cluster.add_router()
        (tier,) = cluster.workers["prefill-4"].transfers.tiers.tiers
        await cluster.same(prompt := random_prompt(100, 0), 1, alone)
        await until(lambda: len(tier.entries) >= 5)
        await cluster.same(random_prompt(127, 1), 1, alone)
        reply = await cluster.same(prompt, 20, split)
        assert reply.usage.cached_tokens >= 80 and reply.route.transferred_tokens == 96


@pytest.mark.parametrize("method", ["eagle3", "mtp"])
def test_a_head_reads_the_sum_of_the_ranks(tiny, tmp_path, drafts_look_free, method):
    if method == "mtp":
        model, logits_of, head = tmp_path, write_with_mtp(tmp_path, "glm4_moe"), None
    else:
        model, logits_of, head = tiny, write_eagle3(tmp_path, tiny), str(tmp_path)
    loaded = load(model, 2, spec_method=method, spec_model=head, spec_tokens=2)
    with contextlib.closing(loaded.engine):
        _, made = guesses(loaded.engine, [random_prompt(21, 0)], max_tokens=8)
    assert_all_right(made, logits_of)


async def test_drafts_and_copied_blocks_reach_every_rank(tiny):
    async with cluster_of(tiny, [], spec_method="draft_model", spec_model=tiny) as cluster:
        await add_workers(cluster, "colocated-2")
        cluster.front, engine = await cluster.add_router(), cluster.workers["colocated-2"].engine
        engine.speculator._cost = StepCost({1: 1000, 4096: 1000}, 0)  # so that drafts always pay
        prompt = random_prompt(21, 0)
        await cluster.same(prompt, 24)
        assert sum(engine.speculator.kept_counts[1:])

        launch, copies = engine._engine.runner.launch, []
        engine._engine.runner.launch = lambda batch: (copies.extend(batch.copies), launch(batch))
        body = {"model": "tiny", "prompt": prompt, "max_tokens": 8, "use_beam_search": True, "n": 3}
        beams = (await cluster.front.http.post("/v1/completions", json=body)).json()["choices"]
        await add_workers(cluster, "colocated-1")
        alone = await cluster.add_router("colocated-1")
        assert beams == (await alone.http.post("/v1/completions", json=body)).json()["choices"]
        assert copies


def test_a_size_that_does_not_divide_the_model_starts_no_rank(tiny):
    with pytest.raises(
        StartupError, match="size of 3 does not divide the model; these do: 1, 2, 4"
    ):
        load(tiny, 3, lambda *_: pytest.fail("a rank was started"))


def test_a_rank_that_ends_as_it_starts_fails_the_start(tiny):
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as rank:

        def start(*_):
            rank.kill()
            return rank.pid

        with pytest.raises(SplitserveError, match="its rank 1 ended as it started"):
            load(tiny, 2, start)


def test_a_rank_that_ends_before_it_joins_fails_the_start(tiny):
    script = "import sys; from multiprocessing.connection import Client; "
    script += "steps, calls = Client(sys.argv[1]), Client(sys.argv[1]); steps.recv()"
    ranks = []

    def start(_, assignment):
        ranks.append(subprocess.Popen([sys.executable, "-c", script, socket_path(assignment)]))
        return ranks[0].pid

    with pytest.raises(SplitserveError, match=r"its rank 1 ended$"):
        load(tiny, 2, start)
    ranks[0].wait()


def test_every_row_is_summed_in_rank_order(tmp_path):
    parts = torch.randn(3, 200, 576)

    def rank(index):
        place = {"ranks": 3, "rank": index, "rendezvous": str(tmp_path)}
        ranks, _ = join(WorkerSlot(id="w", role="decode", **place), "cpu")
        ranks.all_reduce(rows := parts[index].clone())
        return rows, ranks  # a group that ended now could cut its peers off

    with ThreadPoolExecutor(3) as threads:
        for rows, _ in list(threads.map(rank, range(3))):
            assert torch.equal(rows, parts[0] + parts[1] + parts[2])


async def test_what_only_another_rank_finds_wrong_is_told_and_none_is_left(tmp_path):
    weights = write_checkpoint(tmp_path, "mixtral") / "model.safetensors"
    tensors, experts = load_file(weights), "model.layers.1.block_sparse_moe.experts"
    del tensors[f"{experts}.2.w1.weight"]
    save_file(tensors, weights)
    ranks = []

    def start(*arguments):
        ranks.append(psutil.Process(fork_rank(*arguments)))
        return ranks[-1].pid

    cause = f"the checkpoint has no gate weights for expert 2 of {experts}"
    with pytest.raises(SplitserveError, match=f"rank 2 failed: {cause}"):
        load(tmp_path, 4, start)
    await until(lambda: not still_running(ranks))
