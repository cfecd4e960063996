"""Incremental penalties equal those counted from scratch, with drafts as without."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.engine.processors import Row
from splitserve.engine.sequence import GenerationParams

TOKENS = st.lists(st.integers(0, 6), max_size=5)


def entries(parts):
    return [pair for part in parts for pair in zip(part.token_ids, part.values, strict=True)]


@given(prompt=TOKENS, steps=st.lists(st.tuples(TOKENS, TOKENS), max_size=6))
def test_each_row_sees_the_tokens_and_the_drafts_before_it(prompt, steps):
    params = GenerationParams(
        max_tokens=99,
        repetition_penalty=1.5,
        frequency_penalty=0.25,
        presence_penalty=-1,
        logit_bias={2: 8},
        min_tokens=4,
        stop_token_ids=frozenset([9]),
    )
    tokens, processors = list(prompt), params.new_processors(len(prompt))
    for added, drafts in steps:
        tokens += added
        rows = [Row() for _ in range(1 + len(drafts))]
        for processor in processors:
            processor.edit(tokens, drafts, rows)
        for i, row in enumerate(rows):
            output, shifts = tokens[len(prompt) :] + drafts[:i], Counter()
            assert sorted(entries(row.penalties)) == [(t, 1.5) for t in sorted({*prompt, *output})]
            for token, value in entries(row.shifts):
                shifts[token] += value
            wanted = [(t in output) - output.count(t) / 4 + 8 * (t == 2) for t in range(7)]
            assert [shifts[token] for token in range(7)] == pytest.approx(wanted)
            assert shifts[9] == (float("-inf") if len(output) < 4 else 0)


WORDS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple), min_size=1)
FEW = st.lists(st.integers(0, 2), max_size=5)


@given(words=WORDS, prompt=FEW, output=FEW, drafts=FEW)
def test_a_token_is_banned_just_where_it_would_end_a_bad_word(words, prompt, output, drafts):
    (processor,) = GenerationParams(max_tokens=99, bad_words=words).new_processors(len(prompt))
    rows = [Row() for _ in range(1 + len(drafts))]
    processor.edit(prompt + output, drafts, rows)
    for i, row in enumerate(rows):
        answers = [(*output, *drafts[:i], token) for token in range(3)]
        wanted = {each[-1] for each in answers for word in words if each[-len(word) :] == word}
        assert set(entries(row.shifts)) == {(token, float("-inf")) for token in wanted}
