"""How chunks become Messages events, wherever they are cut."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.core.outputs import Chunk, ToolCall
from splitserve.router.api.anthropic.replies import EventWriter, Reply
from splitserve.router.api.anthropic.tool_input import InputPieces, whole_input

TEXTS = st.text('a"\\\n\t{}é')


def streamed(arguments, cuts=()):
    pieces, places = InputPieces(), [0, *sorted(cuts), len(arguments)]
    parts = [pieces.push(arguments[start:end]) for start, end in itertools.pairwise(places)]
    return "".join(parts) + pieces.flush()


@given(st.dictionaries(TEXTS, TEXTS), st.booleans(), st.sets(st.integers(0, 60)))
def test_arguments_read_the_same_however_they_are_cut(value, is_raw, cuts):
    arguments = " " + json.dumps(value, indent=1)
    if is_raw:  # as a model writes a file
        arguments = r"\\".join(
            part.replace(r"\n", "\n").replace(r"\t", "\t") for part in arguments.split(r"\\")
        )
    assert json.loads(streamed(arguments, cuts)) == whole_input(arguments, False) == value


@pytest.mark.parametrize("arguments", ["Paris", "[1]", '"{}"', "null"])
def test_arguments_that_are_no_object_are_put_in_one(arguments):
    expected = {"INVALID_JSON": arguments}
    assert json.loads(streamed(arguments, [1])) == whole_input(arguments, False) == expected


@pytest.mark.parametrize("is_cut", [False, True])
def test_any_arguments_can_be_written_as_an_object(is_cut):
    assert whole_input("", is_cut) == {}
    deep = '{"a":' * 300 + "1" + "}" * 300
    for arguments in (deep, '{"a": NaN}', '{"a": 1e999}', '{"a" 1'):
        assert whole_input(arguments, is_cut) == {"INVALID_JSON": arguments}


def test_the_rest_of_a_call_comes_before_the_text_and_the_call_in_its_chunk():
    limits = {"prompt_tokens": 1, "max_tokens": 9, "max_model_len": 99}
    writer = EventWriter(Reply(id="msg", model="tiny", hides_thoughts=False, **limits))
    first = [ToolCall(index=0, id="a", name="look", arguments='{"a"')]
    rest = [ToolCall(index=0, arguments=": 1}"), ToolCall(index=1, id="b", name="f", arguments="{")]
    chunks = [Chunk(text="", token_ids=[], tool_calls=first)]
    chunks += [Chunk(text="And", token_ids=[], tool_calls=rest)]
    deltas = [e for chunk in chunks for e in writer.events(chunk) if "delta" in e]
    pieces = [(e["index"], e["delta"].get("text") or e["delta"]["partial_json"]) for e in deltas]
    assert pieces == [(0, '{"a"'), (0, ": 1}"), (1, "And"), (2, "{")]
