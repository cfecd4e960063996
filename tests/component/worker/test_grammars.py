"""A grammar's masks with drafts are those that it would give had the drafts been output."""

import asyncio
import functools
import random
import re
from pathlib import Path

import numpy as np
import pytest
from llguidance import LLParserLimits

from splitserve.client import InvalidRequestError
from splitserve.core.requests.sampling import StructuredOutputs
from splitserve.engine.processors import ProcessorError, Row, StateLostError
from splitserve.text.grammar import write_grammar
from splitserve.text.grammar_compiler import Converter, compile_grammar
from splitserve.worker.grammars import Grammars
from support.checkpoints import EOS, byte_tokenizer
from support.clusters import cluster_of
from support.schemas import byte_level, random_schema

pytestmark = pytest.mark.usefixtures("unhurried_masks")
VOCAB_SIZE = 320  # more than the tokenizer has
FORMS = [{"json": random_schema(seed)} for seed in range(8)] + [{"regex": "(ab)*c?"}]


def converted(form):
    return Converter(byte_level()).convert(write_grammar(form, None, None, {}))


def allowed(row):
    return np.unpackbits(np.frombuffer(row.mask, np.uint8), bitorder="little").nonzero()[0].tolist()


@pytest.mark.parametrize("form", FORMS, ids=range(len(FORMS)))
async def test_drafts_right_wrong_or_past_the_end_leave_no_trace(tiny, form):
    grammars, rng = Grammars(Path(tiny), VOCAB_SIZE), random.Random(0)
    grammar = converted(StructuredOutputs.model_validate(form))

    async def fresh(tokens):
        row = Row()
        (await grammars.mask(grammar, tokens, 1)).edit(tokens, [], [row])
        return row

    tokens = [0]
    mask = await grammars.mask(grammar, tokens, 1)
    while tokens[-1] != EOS and len(tokens) < 30:
        drafts, wanted = [], [await fresh(tokens)]
        while len(drafts) < 3 and EOS not in drafts:
            drafts.append(rng.choice(allowed(wanted[-1])))
            if drafts[-1] != EOS:
                wanted.append(await fresh(tokens + drafts))
        drafts += rng.choices([EOS, VOCAB_SIZE - 1, 5], k=2)
        rows = [Row() for _ in range(1 + len(drafts))]
        mask.edit(tokens, drafts, rows)
        assert rows[: len(wanted)] == wanted
        tokens.append(rng.choice(allowed(rows[0])))
    grammars.close()


async def test_a_dead_end_fails_the_sequence_only_once_it_is_output(tiny):
    grammars, (a, b, c) = Grammars(Path(tiny), VOCAB_SIZE), byte_tokenizer().encode("abc")[1:]
    form = StructuredOutputs(grammar='start: "a" "b" endless | "a" "c"\nendless: endless "d"')
    mask = await grammars.mask(converted(form), [0], 1)
    rows = [Row(), Row(), Row()]
    mask.edit([0], [a, b], rows)
    assert [*map(allowed, rows[:2]), rows[2].usable] == [[a], [b, c], False]
    mask.edit([0, a], [], [Row()])
    with pytest.raises(ProcessorError, match="the grammar cannot go on"):
        mask.edit([0, a, b], [], [Row()])
    grammars.close()


async def test_a_long_output_resumes_on_another_worker(tiny):
    grammars, tokenizer = Grammars(Path(tiny), VOCAB_SIZE), byte_level()
    grammar = converted(StructuredOutputs(json={"type": "string", "maxLength": 50_000}))
    tokens, row = [0, *tokenizer.tokenize_str('"' + "a" * 50_000)], Row()
    (await grammars.mask(grammar, tokens, 1)).edit(tokens, [], [row])
    assert allowed(row) == tokenizer.tokenize_str('"')
    grammars.close()


async def test_streams_that_keep_filling_their_lexer_resume_at_most_twice(tiny):
    """Each letter takes the lexer to a new state, and together the streams fill it."""
    grammars, rng = Grammars(Path(tiny), VOCAB_SIZE), random.Random(0)
    grammar = converted(StructuredOutputs(regex="[ab]*a[ab]{24}c"))
    letters, streams = byte_level().tokenize_str("ab"), [[0] for _ in range(30)]
    masks, resumes = [await grammars.mask(grammar, tokens, 1) for tokens in streams], [0] * 30
    for _ in range(200):
        for index, tokens in enumerate(streams):
            tokens += rng.choices(letters, k=50)
            try:
                masks[index].edit(tokens, [], [row := Row()])
            except StateLostError:
                resumes[index] += 1
                masks[index] = await grammars.mask(grammar, tokens, 1)
                masks[index].edit(tokens, [], [row := Row()])
            assert set(letters) <= set(allowed(row))
    assert 1 <= min(resumes) <= max(resumes) <= 2
    grammars.close()


@pytest.fixture
def small_lexers(monkeypatch):
    limits = LLParserLimits(max_lexer_states=400, verbose_errors=False)
    compile_small = functools.partial(compile_grammar, limits=limits)
    monkeypatch.setattr("splitserve.worker.grammars.compile_grammar", compile_small)


@pytest.mark.usefixtures("small_lexers")
async def test_a_full_lexer_fails_only_the_request_that_fills_one_alone(tiny):
    async with cluster_of(tiny, ["colocated-0"], kv_blocks=256) as cluster:
        form = {"structured_outputs": {"regex": "[ab]*a[ab]{24}c"}, "timeout_s": 60}
        bias = {"logit_bias": {byte_level().tokenize_str("c")[0]: -100}, "temperature": 2}
        generate = functools.partial(cluster.front.client.generate, "Go", **form, **bias)
        replies = await asyncio.gather(*(generate(max_tokens=60, seed=i) for i in range(12)))
        assert all(re.fullmatch("[ab]{60}", reply.text) for reply in replies)
        assert any("lexer" in reply.route.reason for reply in replies)
        with pytest.raises(InvalidRequestError, match="the grammar cannot go on"):
            await generate(max_tokens=480, seed=0)
        await cluster.clean()
