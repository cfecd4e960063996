"""On real processes, no block is leaked, misread or miscounted, and a full pool still advances."""

import asyncio
import itertools

import pytest
import pytest_asyncio

from support.checkpoints import assert_greedy
from support.clusters import GREEDY, random_prompt
from support.real_clusters import holds_nothing, real_cluster
from support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(tiny):
    async with real_cluster(tiny) as cluster:
        yield cluster


@pytest_asyncio.fixture(loop_scope="module")
async def cluster(shared):
    """Clean after each test."""
    yield shared
    for worker in shared.living:
        worker.release()
    await shared.clean()


def three_clients(cluster, prompt_tokens, seed):
    """Over gRPC, and over HTTP both whole and streamed. Each would fill the context."""
    router, ask = cluster.router, {"max_tokens": 512 - prompt_tokens, **GREEDY}
    first, *rest = (random_prompt(prompt_tokens, f"{seed} {i}") for i in range(3))
    calls = [router.client.generate(first, **ask)] + [
        router.http.post("/v1/completions", json={"prompt": prompt, "stream": stream, **ask})
        for prompt, stream in zip(rest, (False, True), strict=True)
    ]
    return [asyncio.create_task(call) for call in calls]


async def leave(clients):
    assert all([client.cancel() for client in clients])  # noqa: C419
    await asyncio.wait(clients)


async def test_clients_that_leave_while_queued_cost_no_work(cluster):
    decode, prefill = cluster["decode-0"], cluster["prefill-0"]
    decode.brake(after_steps=1)
    staying = asyncio.create_task(cluster.same(random_prompt(500, "queued"), 12))
    await decode.held()
    clients = three_clients(cluster, 100, "queued")
    await decode.held(jobs=4)
    decode.brake(after_steps=2)  # in which the scheduler finds no room for them
    await decode.held(jobs=4)
    await cluster.router.sees(lambda status: status["decode-0"]["waiting"] == 3)
    tokens = decode.levers.tokens + prefill.levers.tokens
    await leave(clients)
    await decode.held(jobs=1)
    decode.release()
    await staying
    await cluster.idle()
    assert decode.levers.tokens + prefill.levers.tokens == tokens + 12 - 3


async def test_clients_that_leave_while_prefilling_stop_the_prefill(cluster):
    decode, prefill = cluster["decode-0"], cluster["prefill-0"]
    prefill.brake(after_steps=1)
    clients = three_clients(cluster, 140, "prefilling")
    await prefill.held(jobs=3)
    steps = prefill.levers.steps, decode.levers.steps
    await leave(clients)
    await prefill.held(jobs=0)
    prefill.release()
    await until(lambda: prefill.levers.steps > steps[0])
    await cluster.idle()
    assert (prefill.levers.steps, decode.levers.steps) == (steps[0] + 1, steps[1])


async def test_clients_that_leave_while_transferring_leave_nothing(cluster):
    decode, router = cluster["decode-0"], cluster.router
    decode.hold_reads()
    steps, clients = decode.levers.steps, three_clients(cluster, 100, "transferring")
    await until(lambda: decode.levers.reads_asked == decode.levers.read_limit + 3)
    await router.sees(lambda s: s["decode-0"]["running"] == s["prefill-0"]["running"] == 3)
    await leave(clients)
    await router.sees(lambda s: not s["decode-0"]["running"] and holds_nothing(s["prefill-0"]))
    decode.release()
    await cluster.idle()
    assert decode.levers.steps == steps


@pytest.mark.parametrize(("steps", "preempted"), [(10, 0), (400, 3)])
async def test_clients_that_leave_while_decoding_or_preempted_stop_their_work(
    cluster, steps, preempted
):
    decode, router = cluster["decode-0"], cluster.router
    before = (await router.metric("preemptions_total")).total()
    decode.brake()
    staying = asyncio.create_task(cluster.same(random_prompt(2, steps), steps + 20))
    await decode.held()
    clients = three_clients(cluster, 2, steps)
    await decode.held(jobs=4)
    decode.brake(after_steps=steps)
    await decode.held(jobs=4)
    await router.sees(
        lambda s: (s["decode-0"]["running"], s["decode-0"]["waiting"]) == (4 - preempted, preempted)
    )
    if preempted:
        await until(lambda: more_preemptions(router, before))
    tokens = decode.levers.tokens
    await leave(clients)
    await decode.held(jobs=1)
    decode.release()
    await staying
    await cluster.idle()
    assert decode.levers.tokens == tokens + 20 + (3 - preempted)  # the held step had them still


async def more_preemptions(router, than):
    return (await router.metric("preemptions_total")).total() > than


async def test_prefill_is_clean_as_soon_as_decode_refuses_what_it_computed(cluster):
    decode, router = cluster["decode-0"], cluster.router
    decode.hold_reads()
    decode.brake()
    decode.levers.cut_read = decode.levers.reads_asked + 1
    request = asyncio.create_task(cluster.same(random_prompt(49, "refused")))
    await decode.read_is_held()
    await router.sees(lambda status: status["prefill-0"]["blocks"]["in_use"] == 3)
    decode.levers.read_limit += 1
    await router.sees(lambda status: holds_nothing(status["prefill-0"]))
    assert not request.done()
    decode.release()
    assert (await request).route.transferred_tokens == 0


async def test_bytes_that_land_after_a_cancellation_harm_nobody(cluster):
    decode, router = cluster["decode-0"], cluster.router
    decode.levers.late_read = decode.levers.reads_asked + 1
    x = asyncio.create_task(cluster.same(random_prompt(49, "x")))
    await router.sees(lambda s: s["decode-0"]["running"] == s["prefill-0"]["running"] == 1)
    await until(lambda: decode.levers.reads_asked == decode.levers.late_read)
    await leave([x])
    status = await router.sees(
        lambda s: not s["decode-0"]["running"] and holds_nothing(s["prefill-0"])
    )
    assert status["decode-0"]["blocks"]["in_use"] == 3

    y = random_prompt(29 * 16 - 30, "y")  # with its answer, every block that X has left
    decode.brake(after_steps=25)
    request = asyncio.create_task(cluster.same(y, 30))
    await decode.held()
    assert decode.levers.reads_ended == decode.levers.reads_asked - 1
    decode.levers.late_read = 0
    await until(lambda: decode.levers.reads_ended == decode.levers.reads_asked)
    decode.release()
    await request
    assert (await cluster.same(y, 30)).usage.cached_tokens == 27 * 16


async def test_a_transfer_cut_halfway_leaves_nothing_in_the_cache(cluster):
    levers, prompt = cluster["decode-0"].levers, random_prompt(100, "cut")
    levers.cut_read = levers.reads_asked + 2
    assert "failed (cut)" in (await cluster.same(prompt)).route.reason
    await cluster.same(prompt)


async def test_decode_is_clean_after_its_source_froze_mid_transfer_and_was_killed(tiny):
    async with real_cluster(tiny, environment={"UCX_TLS": "tcp"}) as cluster:
        decode, prefill, router = cluster["decode-0"], cluster["prefill-0"], cluster.router
        decode.hold_reads(after_reads=1)
        request = asyncio.create_task(cluster.same(random_prompt(100, 0)))
        await decode.read_is_held()
        await prefill.freeze()
        decode.release()
        await until(lambda: decode.levers.reads_begun == 2)
        await router.sees(lambda status: status["decode-0"]["running"])
        await leave([request])
        status = await router.sees(lambda status: not status["decode-0"]["running"])
        assert status["decode-0"]["transport"] == "ucx/tcp"
        assert status["decode-0"]["blocks"]["in_use"] and decode.levers.reads_ended == 1
        await prefill.kill()
        await cluster.clean()
        assert decode.levers.reads_ended == 2


async def test_what_a_frozen_decode_worker_reads_after_its_lease_is_thrown_away(tiny):
    workers = {"prefill-0": {"peer_timeout_s": 1}, "decode-0": {}}
    async with real_cluster(tiny, workers, kv_blocks=8) as cluster:
        decode, source = cluster["decode-0"], await cluster.add_router("prefill-0")
        decode.hold_reads()
        request = asyncio.create_task(cluster.same(random_prompt(49, 0)))
        await decode.read_is_held()
        await decode.freeze()
        decode.release()
        await cluster.same(random_prompt(127, 1), 1, source)  # overwrites the whole source pool
        decode.thaw()
        route = (await request).route
        # A slow machine keeps it frozen until the source has hung up as well.
        assert "the lease expired" in route.reason or "failed (unavailable)" in route.reason
        assert (route.transferred_tokens, decode.levers.reads_ended) == (0, 1)
        await cluster.clean()


async def test_free_blocks_full_of_nan_change_nothing(tiny):
    workers = {name: {"levers": {"nan_pool": True}} for name in ("prefill-0", "decode-0")}
    async with real_cluster(tiny, workers) as cluster:
        await asyncio.gather(*(cluster.same(random_prompt(n, n), 20) for n in (5, 33, 70)))


@pytest.mark.parametrize("transport", ["ucx", "grpc"])
async def test_lengths_around_every_limit_with_each_worker_cold_partly_or_fully_warm(
    tiny, transport
):
    async with real_cluster(tiny, transport=transport, max_model_len=128, kv_blocks=8) as cluster:
        direct = {name: await cluster.add_router(name) for name in cluster.workers}
        lengths = [1, 15, 16, 17, 32, 33, 47, 48, 49, 64, 65, 97, 112, 113, 126, 127]
        for case in itertools.product(lengths, [0, 0.5, 1], [0, 0.5, 1]):
            length, prompt, held = case[0], random_prompt(case[0], str(case)), {}
            whole_blocks = (length - 1) // 16 * 16
            for name, warmth in zip(direct, case[1:], strict=True):
                held[name] = min(int(length * warmth) // 16 * 16, whole_blocks)
                if warm := prompt[: int(length * warmth)]:
                    await direct[name].client.generate(warm, max_tokens=1)
            reply = await cluster.same(prompt, min(3, 128 - length))
            missing = whole_blocks - held["decode-0"]
            assert reply.route.transferred_tokens == missing, case
            assert reply.usage.cached_tokens == held["prefill-0" if missing else "decode-0"], case
        await cluster.clean()
        assert not (await cluster.router.metric("transfer_failures_total")).total()


async def test_a_pool_of_seven_blocks_with_prompts_of_four_and_three_and_speculation(tiny):
    async with real_cluster(tiny, kv_blocks=7, spec_method="ngram") as cluster:
        prompts = [random_prompt(8, 1) * 8, random_prompt(8, 2) * 6]
        await asyncio.gather(*(cluster.same(prompt, 112 - len(prompt)) for prompt in prompts))
        await cluster.clean()
        assert (await cluster.router.metric("draft_tokens_total"))["decode-0"]


async def test_outputs_that_total_four_times_the_pool(cluster):
    decode, router = cluster["decode-0"], cluster.router
    before = (await router.metric("preemptions_total")).total()
    prompts = [random_prompt(20, i) for i in range(16)]
    decode.brake()
    replies = asyncio.gather(
        *(router.client.generate(p, max_tokens=128, **GREEDY) for p in prompts)
    )
    await decode.held(jobs=16)
    decode.release()
    for prompt, reply in zip(prompts, await replies, strict=True):
        assert len(reply.token_ids) == 128
        assert_greedy(cluster.model, prompt, reply.token_ids)
    await until(lambda: more_preemptions(router, before))
