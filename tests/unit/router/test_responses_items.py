"""The pure parts of the Responses API: items to messages, and chunks to items."""

import itertools
import json

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.core.outputs import Chunk, ToolCall
from splitserve.router.api.responses.conversation import messages_of
from splitserve.router.api.responses.custom_input import CustomInput
from splitserve.router.api.responses.items import read_input
from splitserve.router.api.responses.output import Output
from splitserve.router.api.responses.tools import Callee
from splitserve.router.api.responses.truncation import shortenings

CUTS = st.lists(st.integers(0, 99), max_size=30)


def said(role, text):
    return {"role": role, "content": text}


def pieces(sequence, cuts):
    edges = [0, *sorted(cut % (len(sequence) + 1) for cut in cuts), len(sequence)]
    return [sequence[start:end] for start, end in itertools.pairwise(edges)]


def custom_input(parts):
    reader = CustomInput()
    return "".join(map(reader.push, parts)) + reader.flush()


def test_a_turn_is_one_message_and_only_the_first_is_the_systems():
    items = [
        said("system", "B"),
        said("developer", "C"),
        said("user", "Q"),
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm"}]},
        said("assistant", "So"),
        {"type": "function_call", "call_id": "1", "name": "f", "namespace": "n", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "ls"},
        {"type": "function_call_output", "call_id": "1", "output": "3"},
        said("developer", "D"),
        said("user", "R"),
    ]
    functions = [{"name": "n__f", "arguments": "{}"}, {"name": "g", "arguments": '{"input":"ls"}'}]
    calls = [
        {"id": id, "type": "function", "function": f} for id, f in zip("12", functions, strict=True)
    ]
    assert messages_of("A", read_input(items)) == [
        said("system", "A\n\nB\n\nC"),
        said("user", "Q"),
        said("assistant", "So") | {"reasoning_content": "Hm", "tool_calls": calls},
        said("tool", "3") | {"tool_call_id": "1", "name": "n__f"},
        said("user", "D\n\nR"),
    ]


@given(st.text(st.sampled_from('a"\\\n/u🙂é\0') | st.characters(codec="utf-8")), st.booleans())
def test_a_custom_input_is_the_same_whole_and_letter_by_letter(text, in_ascii):
    arguments = json.dumps({"input": text}, ensure_ascii=in_ascii)
    assert custom_input([arguments]) == custom_input(arguments) == text


@given(st.lists(st.sampled_from(["\\", "u", "\\u", "d83d", "de42", "00", '"', "x", "\n"])))
def test_a_badly_escaped_custom_input_is_still_text(parts):
    assert orjson.dumps(custom_input(['{"input": "', *parts, '"}']))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"code": "ls"}', "ls"),
        ('{"why": 1, "input": "ls"}', "ls"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ('{"input": "a\\d\nb"}', "a\\d\nb"),
        ('{"input": "cut sho', "cut sho"),
        ('{"inp', ""),
    ],
)
def test_a_custom_input_that_the_model_wrote_its_own_way(arguments, text):
    assert custom_input(arguments) == text


@given(st.lists(st.sampled_from(['"', "\\", "u", "d83d", "de42", "x", ",", ":", "}", " "])), CUTS)
def test_a_custom_input_has_given_the_same_so_far_however_it_was_cut(parts, cuts):
    arguments = '{"input": "' + "".join(parts)
    assert "".join(map(CustomInput().push, pieces(arguments, cuts))) == CustomInput().push(
        arguments
    )


def said_in(text="", thought="", *calls):
    return Chunk(text=text, token_ids=[], reasoning_content=thought, tool_calls=list(calls))


@given(CUTS)
def test_no_word_and_no_call_is_split_however_the_runs_of_one_kind_are_cut(cuts):
    def arguments(index, text):
        return [
            said_in("", "", ToolCall(index=index, arguments=p)) for p in pieces(text, cuts) if p
        ]

    chunks = [
        *(said_in(thought=piece) for piece in pieces("THOUGH", cuts)),
        said_in("b", "T", ToolCall(index=0, id="f", name="f")),  # one token may hold all three
        *map(said_in, pieces("efore", cuts)),
        *arguments(0, '{"a": 1'),
        said_in("be", "", ToolCall(index=0, arguments="}")),
        *map(said_in, pieces("tween", cuts)),
        said_in("", "", ToolCall(index=1, id="g", name="g")),
        *arguments(1, '{"input": "ls"}'),
    ]
    output = Output("resp_" + "0" * 32, {"g": Callee("g", is_custom=True)}, False, frozenset())
    events = [event for chunk in chunks for event in output.add(chunk)] + output.end("completed")
    written = [
        item.get("arguments") or item.get("input") or item["content"][0]["text"]
        for item in output.items
    ]
    assert written == ["THOUGHT", "before", '{"a": 1}', "between", "ls"]
    indexes = [event["output_index"] for event in events]
    assert indexes == sorted(indexes)


def test_shortening_keeps_the_task_and_each_calls_results_and_its_cuts_stay_put():
    def loop(steps):
        turns = [said(role, f"{n:084}") for n in range(steps) for role in ("assistant", "tool")]
        return [said("system", "S"), said("user", "Task"), *turns]

    attempts = list(shortenings(loop(20), 1000))
    assert attempts[0] == loop(20) and attempts[-1] == loop(20)[:2] + loop(20)[-2:]
    assert all(len(longer) > len(shorter) for longer, shorter in itertools.pairwise(attempts))
    for kept in attempts:
        assert [message["role"] for message in kept[:3]] == ["system", "user", "assistant"]
    later = [kept[:3] for kept in shortenings(loop(21), 1000)]
    assert all(kept[:3] in later for kept in attempts[:-1])
    assert len(list(shortenings(loop(5000), 1000))) <= 14


@pytest.mark.parametrize("text", ['rm -rf /tmp/"build dir"', 'print({"a": "b"}, "c")', '""'])
@pytest.mark.parametrize("rest", ['"}', '" }\n', '", "more": "x"}'])
@given(st.lists(st.integers(0, 99), max_size=9))
def test_a_quote_that_the_model_did_not_escape_does_not_cut_a_custom_input(text, rest, cuts):
    assert custom_input(pieces('{"input": "' + text + rest, cuts)) == text


def test_a_whole_call_is_complete_though_the_text_after_it_is_cut():
    output = Output("resp_" + "0" * 32, {}, False, frozenset())
    call = ToolCall(index=0, id="1", name="f", arguments="{}")
    output.add(Chunk(text="And so", token_ids=[], tool_calls=[call]))
    output.end("incomplete")
    assert [item["status"] for item in output.items if "call_id" in item] == ["completed"]
