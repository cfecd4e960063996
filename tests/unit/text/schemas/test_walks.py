"""A limit of the parser that only trips some tokens in is met in the trial."""

import pytest

from splitserve.core.requests.sampling import StructuredOutputs
from splitserve.text.grammar import write_grammar
from support.schemas import Language


def after_a_greeting(words):
    options = " | ".join(f'"w{number}."' for number in range(words))
    form = StructuredOutputs(grammar=f'start: "Hello" " there " word\nword: {options}')
    return Language(write_grammar(form, None, None, {}))


def test_thousands_of_alternatives_work():
    assert after_a_greeting(3_000).has("Hello there w2999.")


def test_too_many_are_refused_although_the_first_mask_is_cheap():
    with pytest.raises(ValueError, match="choosing a token would be too much work"):
        after_a_greeting(12_000)


def test_a_large_enum_works_inside_an_object():
    names = [f"{number * 7919 % 100_003:x}" for number in range(20_000)]
    language = Language.of_schema({"properties": {"a": {"enum": names}}, "type": "object"})
    assert language.has_document({"a": names[-1]})
