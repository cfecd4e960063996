"""Logits that are NaN or infinite fail their own request, and leave nothing in the cache."""

import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch

from splitserve.backends.cpu.runner import CpuRunner
from splitserve.engine.sequence import (
    Failed,
    GenerationParams,
    PromptScoring,
    SampleFault,
    Sequence,
    State,
)
from support.bad_token import BAD_TOKEN, write_checkpoint_with_a_bad_token
from support.checkpoints import VOCAB_SIZE
from support.engines import generate, make_engine
from support.hashing_device import (
    BLOCK,
    HashingRunner,
    add,
    assert_complete,
    make,
    run,
    speculate,
)

NAN = "the model's logits were NaN or infinite"
HEALTHY = [[5, 6, 7], list(range(20, 60))]


class Spoiling(HashingRunner):
    """A row that is drawn after one of the token ids in `spoils` has bad logits."""

    spoils = ()

    def run(self, batch, sampling):
        result = super().run(batch, sampling)
        slots = batch.slots[batch.sample_rows].tolist()
        rows = [row for row, slot in enumerate(slots) if self.token_in(slot) in self.spoils]
        return dataclasses.replace(result, faults=dict.fromkeys(rows, SampleFault.BAD_LOGITS))


class Guessing:
    """Always drafts one token."""

    def __init__(self, token):
        self.token = token

    def follow(self, launched):
        pass

    def chances(self, sequence, most):
        return [1.0][:most]

    def cost_ms(self, sequences):
        return 0

    def draft(self, counts):
        return {sequence: [self.token] for sequence in counts}

    def learn(self, sequence, drafted, kept):
        pass


def spoiling(overlaps=False, **shape):
    engine = make(64, **shape)
    engine.runner = Spoiling(overlaps)
    engine.runner.spoils = [9]
    return engine


def submit(engine, prompt, scores_prompt=False, **params):
    sequence = Sequence(list(prompt), len(prompt), GenerationParams(**params))
    sequence.processors = sequence.params.new_processors(len(prompt))
    sequence.scoring = PromptScoring(prompt[1:], 2) if scores_prompt else None
    engine.scheduler.add(sequence)
    return sequence


def events_of(engine, sequence):
    return [event for event in engine.scheduler.take_events() if event.sequence is sequence]


@pytest.mark.parametrize("overlaps", [False, True])
def test_only_that_request_fails_and_none_of_its_blocks_stays_cached(overlaps):
    engine = spoiling(overlaps, budget=8)
    healthy = add(engine, [2] * 9, max_tokens=20)
    broken = add(engine, [1] * 5 * BLOCK + [9], max_tokens=20)
    run(engine)
    scheduler, pool = engine.scheduler, engine.scheduler.cache.pool
    assert_complete(healthy)
    assert events_of(engine, broken) == [Failed(broken, NAN, is_server_fault=True)]
    assert scheduler.results.nan_failures == 1 and not pool.ledger().in_use
    assert pool.entries.keys() == set(healthy.hashes)
    assert {h for h, is_held in pool.take_changes().items() if is_held} == set(healthy.hashes)


def test_a_suspect_prefix_is_computed_again_and_not_filled_from_a_tier_or_a_peer():
    engine, prefix = spoiling(), [1] * 3 * BLOCK
    add(engine, [*prefix, 1], max_tokens=1)
    run(engine)
    add(engine, [*prefix, 9], max_tokens=1)
    run(engine)
    engine.scheduler.cache.tiers = SimpleNamespace(reloadable=lambda chain, at: len(chain) - at)
    again = add(engine, [*prefix, 2], {"wants_fill": True}, max_tokens=3)
    run(engine)
    assert_complete(again)
    assert again.cached_tokens == 0
    longer = add(engine, prefix + [2] * 3 * BLOCK, {"wants_fill": True}, max_tokens=1)
    engine.step()
    assert longer.state is State.FILLING and longer.computed >= len(prefix)


def test_a_fork_that_fails_leaves_its_parent_and_its_sibling_running():
    engine = spoiling()
    parent = add(engine, [1] * (2 * BLOCK + 2), {"parks": True}, max_tokens=1)
    run(engine)
    broken, sibling = (
        add(engine, [*parent.tokens[:-1], token], {"parent": parent}, max_tokens=6)
        for token in (9, 2)
    )
    run(engine)
    assert_complete(sibling)
    assert events_of(engine, broken) == [Failed(broken, NAN, is_server_fault=True)]
    engine.scheduler.finish(parent)
    assert not engine.scheduler.cache.pool.longest_prefix(parent.hashes)
    assert not engine.scheduler.cache.pool.ledger().in_use


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_stream_with_drafts_fails_once_it_has_been_tried_without_them(overlaps):
    engine = spoiling(overlaps)
    speculate(engine, Guessing(1))
    stream = add(engine, [1, 2], max_tokens=50)
    engine.step(), engine.step()
    engine.scheduler.take_events()
    engine.runner.spoils = range(10)
    run(engine)
    assert events_of(engine, stream) == [Failed(stream, NAN, is_server_fault=True)]
    assert (
        engine.scheduler.results.nan_failures == 1
        and not engine.scheduler.cache.pool.ledger().in_use
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint_with_a_bad_token(tmp_path_factory.mktemp("bad-token"))


def assert_fails_alone(engine, **request):
    """The bad token is early in the prompt, so its NaN has to come through the KV."""
    wanted = generate(engine, HEALTHY, max_tokens=6)
    broken = submit(engine, [1, 2, BAD_TOKEN, *range(60, 120)], max_tokens=6, **request)
    beside = [submit(engine, prompt, max_tokens=6) for prompt in HEALTHY]
    run(engine)
    assert events_of(engine, broken) == [Failed(broken, NAN, is_server_fault=True)]
    assert [s.tokens[s.prompt_tokens :] for s in beside] == wanted
    assert not engine.scheduler.cache.pool.longest_prefix(broken.hashes)
    assert generate(engine, HEALTHY, max_tokens=6) == wanted  # in the blocks that it left


@pytest.mark.parametrize(
    "request_",
    [
        {},
        {"temperature": 1.0, "top_k": 5, "top_p": 0.9},
        {"num_top_logprobs": 3},
        {"scores_prompt": True},
        {"logit_bias": {4: 100}, "repetition_penalty": 1.2},
    ],
    ids=["greedy", "sampled", "logprobs", "prompt scores", "edited"],
)
def test_on_the_cpu_a_nan_fails_its_own_request(folder, request_):
    assert_fails_alone(make_engine(CpuRunner, folder), **request_)


@pytest.mark.parametrize("form", ["bfloat16", "int8", "int4", "8-bit KV", "experts"])
def test_no_cpu_format_rounds_a_nan_away(folder, tmp_path, form):
    def runner_type(spec, weights, options):
        options = dataclasses.replace(options, has_8_bit_kv=form == "8-bit KV")
        runner = CpuRunner(spec, weights, options)
        allocate_pool = runner.allocate_pool
        runner.allocate_pool = lambda blocks: allocate_pool(blocks).view(torch.bfloat16)
        return runner

    if form == "experts":
        folder = write_checkpoint_with_a_bad_token(tmp_path, "mixtral")
    quantization = form if form.startswith("int") else "none"
    engine = make_engine(runner_type, folder, dtype=torch.bfloat16, quantization=quantization)
    assert_fails_alone(engine)


def test_a_key_that_turned_nan_in_the_cache_fails_one_request_and_is_computed_again(folder):
    engine, prompt = make_engine(CpuRunner, folder), HEALTHY[1]
    wanted = generate(engine, [prompt], max_tokens=4)
    block = next(iter(engine.scheduler.cache.pool.entries.values())).block
    engine.runner._pool[block, 0, 0, 0, 0, 0] = math.nan
    assert generate(engine, [prompt], max_tokens=4) == [[]]
    assert generate(engine, [prompt], max_tokens=4) == wanted


def test_a_wrong_draft_that_gives_nan_changes_no_answer(folder):
    wanted = generate(make_engine(CpuRunner, folder), HEALTHY[:1], max_tokens=8)
    engine = make_engine(CpuRunner, folder)
    speculate(engine, Guessing(BAD_TOKEN))
    assert generate(engine, HEALTHY[:1], max_tokens=8) == wanted
    assert not engine.scheduler.results.nan_failures


def test_a_request_that_bans_every_token_fails_by_its_own_fault(folder):
    engine = make_engine(CpuRunner, folder)
    stops = frozenset(range(VOCAB_SIZE))
    sequence = submit(engine, [1] * 70, max_tokens=4, min_tokens=2, stop_token_ids=stops)
    run(engine)
    (failed,) = events_of(engine, sequence)
    assert isinstance(failed, Failed) and not failed.is_server_fault
    assert not engine.scheduler.results.nan_failures and engine.scheduler.cache.pool.entries
