"""Where windows and recurrent state are kept, on a device that checks every slot that it reads."""

import pytest

from splitserve.engine.sequence import SampleFault, Sequence, State
from splitserve.engine.speculation.ngram import NgramDrafter
from support.hashing_device import (
    BLOCK,
    LAYOUTS,
    add,
    assert_complete,
    make,
    model_drafter,
    run,
    speculate,
)

HYBRIDS = pytest.mark.parametrize("layout", ["full+windows", "latent+state"])
PROMPT = [i * i % 7 % 5 for i in range(23 * BLOCK + 2)]


def answer(engine, prompt, max_tokens=1):
    sequence = add(engine, prompt, max_tokens=max_tokens)
    run(engine)
    assert_complete(sequence)
    assert engine.scheduler.cache.pool.ledger().in_use == 0
    return sequence


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dropped", [0, BLOCK])
def test_a_next_turn_resumes_at_the_end_of_the_reply_or_just_before(layout, dropped):
    engine = make(256, layout=layout)
    first = answer(engine, PROMPT, max_tokens=6 * BLOCK)
    second = answer(engine, [*first.tokens[: len(first.tokens) - dropped], *[7] * 9])
    assert second.cached_tokens == 29 * BLOCK - dropped


@HYBRIDS
def test_a_turn_that_leaves_the_reply_out_resumes_at_the_end_of_the_prompt(layout):
    engine = make(256, layout=layout)
    answer(engine, PROMPT, max_tokens=10 * BLOCK)
    assert answer(engine, [*PROMPT, *[7] * 9]).cached_tokens == 23 * BLOCK


@HYBRIDS
def test_a_branch_resumes_at_an_interval_and_leaves_a_snapshot_for_the_next(layout):
    engine, interval = make(256, layout=layout), LAYOUTS[layout].snapshot_interval
    answer(engine, PROMPT)
    stem = PROMPT[: (interval + 3) * BLOCK]
    assert answer(engine, [*stem, *[7] * 30]).cached_tokens == interval * BLOCK
    assert answer(engine, [*stem, *[8] * 30]).cached_tokens == len(stem)


@HYBRIDS
def test_equal_prompts_that_come_together_are_computed_once(layout):
    engine = make(256, layout=layout)
    twins = [add(engine, PROMPT, max_tokens=1) for _ in "ab"]
    run(engine)
    for sequence in twins:
        assert_complete(sequence)
    assert sum(len(batch.token_ids) for batch in engine.runner.batches) == len(PROMPT) + 2


def test_a_state_beside_windows_alone_is_not_kept_at_every_block():
    engine = make(1024, layout="window+state")
    answer(engine, PROMPT * 4)
    assert engine.scheduler.cache.pool.ledger().cached < len(PROMPT) * 4 / BLOCK / 2


@HYBRIDS
def test_snapshots_take_at_most_half_as_much_as_the_blocks_under_them(layout):
    engine = make(1024, layout=layout)
    answer(engine, PROMPT * 4, max_tokens=107 * BLOCK)
    ends = 3 * LAYOUTS[layout].moved_blocks(0, 200) - 3 * 200  # the prompt's, and the reply's two
    assert 200 < engine.scheduler.cache.pool.ledger().cached <= 200 * 1.5 + ends


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_window_serves_a_sequence_far_longer_than_the_pool(overlaps):
    blocks = LAYOUTS["window"].peak_blocks(10**6, chunk_tokens=16)
    assert blocks == 10
    answer(make(blocks, overlaps, layout="window"), PROMPT * 2, max_tokens=100)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("streams", [1, 2])
def test_a_lease_gets_back_the_room_for_its_window_from_an_older_stream(overlaps, streams):
    blocks = LAYOUTS["full+wide windows"].peak_blocks(20 * BLOCK, chunk_tokens=4)
    engine = make(blocks, overlaps, budget=4, beside_decode=1, layout="full+wide windows")
    older = [add(engine, [7 + i], max_tokens=10 * BLOCK) for i in range(streams)]
    engine.step()
    lease = Sequence(PROMPT[: 20 * BLOCK], 20 * BLOCK, None)
    engine.scheduler.add(lease)
    run(engine)
    assert lease.committed == 20
    engine.scheduler.finish(lease)
    run(engine)
    for stream in older:
        assert_complete(stream)
    assert engine.scheduler.cache.pool.ledger().in_use == 0


@pytest.mark.parametrize("layout", ["latent+state", "window+state"])
def test_drafts_are_kept_and_rejected_on_a_recurrent_state(layout):
    engine = make(128, layout=layout)
    drafter = model_drafter(engine) if layout == "latent+state" else NgramDrafter()
    speculator = speculate(engine, drafter)
    first = answer(engine, PROMPT, max_tokens=200)
    assert speculator.kept_counts[0] and sum(speculator.kept_counts[1:])
    assert answer(engine, [*first.tokens, 7]).cached_tokens == (len(first.tokens) - 1) // 4 * 4


def fault_once(engine, when):
    run_step = engine.runner.run

    def faulty(batch, sampling):
        result = run_step(batch, sampling)
        if when(batch):
            engine.runner.run = run_step
            result.faults[0] = SampleFault.BAD_LOGITS
        return result

    engine.runner.run = faulty


def test_a_step_whose_drafts_gave_nan_is_tried_again_from_the_state_before_it():
    engine = make(128, layout="latent+state")
    speculate(engine, model_drafter(engine))
    fault_once(engine, lambda batch: len(batch.sample_rows) > 1)
    assert not answer(engine, PROMPT[:9], max_tokens=40).takes_drafts


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_window_or_snapshot_of_a_sequence_with_nan_stays_cached(layout):
    engine = make(256, layout=layout)
    fault_once(engine, lambda batch: batch.context_lens[0] > len(PROMPT) + 3 * BLOCK)
    sequence = add(engine, PROMPT, max_tokens=100)
    run(engine)
    assert sequence.state is State.FINISHED and engine.scheduler.results.nan_failures == 1
    assert engine.scheduler.cache.pool.ledger().free == 256
