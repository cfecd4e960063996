"""A grammar's masks with drafts are those that it would give had the drafts been output."""

import random
from pathlib import Path

import numpy as np
import pytest

from splitserve.engine.processors import ProcessorError, Row
from splitserve.grammar_compiler import Converter
from splitserve.router.grammar import write_grammar
from splitserve.router.inputs import StructuredOutputs
from splitserve.worker.grammars import Grammars
from support.checkpoints import EOS, byte_tokenizer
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


@pytest.mark.parametrize("recompile_s", [60, 0], ids=["quick to compile", "slow to compile"])
async def test_requests_outlive_the_lexer_that_they_share(tiny, monkeypatch, recompile_s):
    """Each letter takes the lexer to a new state, and together the requests fill it."""
    monkeypatch.setattr("splitserve.worker.grammars.RECOMPILE_S", recompile_s)
    grammars, rng = Grammars(Path(tiny), VOCAB_SIZE), random.Random(0)
    grammar = converted(StructuredOutputs(regex="[ab]*a[ab]{24}c"))
    letters, failed = byte_level().tokenize_str("ab"), []
    for request in range(30):
        tokens, row = [0], Row()
        mask = await grammars.mask(grammar, tokens, 1)
        try:
            for _ in range(200):
                tokens += rng.choices(letters, k=50)
                mask.edit(tokens, [], [row])
            assert set(letters) <= set(allowed(row))
        except ProcessorError:
            failed.append(request)
    assert len(failed) == (0 if recompile_s else 1)
    grammars.close()
