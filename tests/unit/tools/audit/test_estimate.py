import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.tools.audit.divergence import find_places, pack
from splitserve.tools.audit.estimate import audit_prompts, cached_tokens

BLOCK = 16
REPLY = pack([1, 2, 3])


@pytest.fixture
def text():
    """Fresh tokens on each call."""
    rng = random.Random(0)
    return lambda low, high=0: pack(rng.choices(range(9, 150_000), k=rng.randint(low, high or low)))


def starts(audit):
    return sorted((min(s.start for s in f.spans), len(f.spans)) for f in audit.faults)


def test_hits_are_whole_blocks_of_earlier_prompts_without_the_last_token(text):
    a = text(48)
    prompts = [a[:32], a[:32], a, a + "x", a[:31] + "xy", "x" + a]
    assert cached_tokens(prompts, BLOCK) == [0, 16, 32, 48, 16, 0]


def test_the_estimate_is_the_hit_rate_of_prompts_rewritten_with_the_fields_last(text):
    head, middle, tail = text(20), text(100), text(300)
    rows = [(text(1, 30), text(0, 9), text(5, 60)) for _ in range(50)]
    audit = audit_prompts([head + a + middle + b + tail + q for a, b, q in rows], BLOCK)
    rewritten = [head + middle + tail + q + a + b for a, b, q in rows]
    assert audit.hit_tokens == 49 * 16
    assert audit.moved_hit_tokens == sum(cached_tokens(rewritten, BLOCK)) == 49 * 416
    assert [(f.lost_prompts, f.lost_tokens) for f in audit.faults] == [
        (49, 49 * 304),
        (49, 49 * 96),
    ]


@pytest.mark.parametrize("head_tokens", [0, 7])
def test_each_template_has_its_own_field(text, head_tokens):
    templates = [(text(head_tokens), text(200)) for _ in range(30)]
    prompts = [head + text(3, 9) + body + text(20) for head, body in templates * 4]
    assert starts(audit_prompts(prompts, BLOCK)) == [(head_tokens, 4)] * 30


def test_a_counter_whose_first_digit_rarely_changes_is_one_field(text):
    body = text(20) * 10
    prompts = [f"n={n:03}{body}{text(9)}" for n in range(102)]
    assert starts(audit_prompts(prompts, BLOCK)) == [(2, 102)]


def test_different_questions_are_no_fault_and_end_the_sharing(text):
    system, opening = text(100), text(4)
    prompts = [system + opening * (i % 2) + text(5, 90) + REPLY for i in range(40)]
    audit = audit_prompts(prompts, BLOCK, REPLY)
    assert not audit.faults
    assert [{span.start for span in place} for place in audit.endings] == [{100}]


def conversations(text, head):
    system, canned = text(100), text(60)
    for _ in range(10):
        history = ""
        for _ in range(4):
            history += text(5, 40) + REPLY
            yield head() + system + REPLY[0] + history
            history += canned + REPLY[0]


def test_conversations_that_grow_are_no_fault_even_with_the_same_answers(text):
    audit = audit_prompts(list(conversations(text, str)), BLOCK, REPLY)
    assert not audit.faults
    assert audit.moved_hit_tokens == audit.hit_tokens > 0


def test_a_field_before_growing_conversations_is_the_only_fault(text):
    audit = audit_prompts(list(conversations(text, lambda: text(6))), BLOCK, REPLY)
    assert starts(audit) == [(0, 40)]


PIECES = st.sampled_from(["\0", "a", "b", "\0" * 40, "ab" * 20, pack(range(100, 150)), REPLY])


@given(st.lists(st.lists(PIECES, min_size=1, max_size=8).map("".join), min_size=1, max_size=12))
def test_fields_never_overlap_and_every_prompt_has_one_ending(prompts):
    fields, endings = find_places(prompts, REPLY)
    reached = [0] * len(prompts)
    for prompt, start, end in (span for place in fields + endings for span in place):
        assert reached[prompt] <= start <= end <= len(prompts[prompt])
        reached[prompt] = end
    assert sorted(span.prompt for place in endings for span in place) == [*range(len(prompts))]
    audit = audit_prompts(prompts, 4, REPLY)
    gain = audit.moved_hit_tokens - audit.hit_tokens
    assert 0 <= gain <= sum(fault.lost_tokens for fault in audit.faults)
