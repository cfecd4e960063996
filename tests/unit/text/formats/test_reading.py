# ruff: noqa: RUF001
"""What models write that no template would: other spellings, slips, and text that is no call."""

import ast
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.core.outputs import Chunk, join_chunks
from splitserve.text.formats import known
from splitserve.text.formats.layout import MARKER
from splitserve.text.formats.literals import LiteralReader
from splitserve.text.formats.value_kinds import ANY, argument_kinds
from splitserve.text.markup import Markup
from splitserve.text.markup_reader import MarkupReader

TYPES = {"s": "string", "n": "integer", "b": "boolean", "a": "array", "o": ["string", "null"]}
TOOLS = {"f": {"properties": {key: {"type": kind} for key, kind in TYPES.items()}}}
TOOLS["f"]["properties"]["u"] = {"anyOf": [{}, {"type": "null"}]}
TAIL = "</function>\n</tool_call>"
NEXT = "<|end|><|start|>assistant"
KIMI = "<|tool_calls_section_begin|><|tool_call_begin|>f:7<|tool_call_argument_begin|>{}"


def xml(**values):
    given = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{given}</function>\n</tool_call>"


def unclosed(**values):
    return xml(**values).replace(f"</parameter>\n{TAIL}", TAIL)


def read(calls, pieces, reasoning="possible", end="stop", past_ids=frozenset()):
    thoughts = known.HARMONY_CHANNELS if calls == known.HARMONY else known.THINK_TAGS
    reader = MarkupReader(Markup(reasoning, calls, TOOLS, False, thoughts, past_ids))
    chunks = [Chunk(text=piece, token_ids=[]) for piece in pieces]
    chunks[-1].finish_reason, chunks[-1].usage, chunks[-1].route = end, "usage", "route"
    for chunk in chunks:
        reader.read(chunk)
    return join_chunks(chunks).choices[0]


def outcome(choice):
    calls = [(call.name, call.arguments) for call in choice.tool_calls]
    return choice.reasoning_content, choice.text, calls, choice.finish_reason


@pytest.mark.parametrize(
    ("calls", "text", "arguments"),
    [
        (known.QWEN_XML, xml(s=5, n=5, b=True, o=None), {"s": "5", "n": 5, "b": True, "o": None}),
        (known.QWEN_XML, xml(s="\n a\n", o="none"), {"s": "\n a\n", "o": "none"}),
        (known.QWEN_XML, xml(s="", n="five", b="NULL"), {"s": "", "n": "five", "b": None}),
        (known.QWEN_XML, xml(a=["it's", (1,), {"k": None}]), {"a": ["it's", [1], {"k": None}]}),
        (known.QWEN_XML, xml(a='["</parameter>"]'), {"a": ["</parameter>"]}),
        (known.QWEN_XML, xml(x=1.5, y="[a] b", z=[1]), {"x": 1.5, "y": "[a] b", "z": [1]}),
        (known.QWEN_XML, "<tool_call><function=f><parameter=s>a</parameter>", {"s": "a"}),
        (known.GLM45, "<tool_call>f<arg_key>n</arg_key><arg_value>1</arg_value>", {"n": 1}),
        (known.GLM47, "<tool_call>f\n</tool_call>", {}),
        (known.QWEN_XML, xml(u="[WIP] fix the bug"), {"u": "[WIP] fix the bug"}),
        (known.QWEN_XML, xml(s=f"a\n{TAIL}\nb"), {"s": f"a\n{TAIL}\nb"}),
        (known.QWEN_XML, unclosed(s="one"), {"s": "one"}),
        (known.QWEN_XML, unclosed(n=1), {"n": 1}),
        (known.QWEN_XML, unclosed(a=[1]), {"a": [1]}),
        (known.GLM47, "<tool_call>f<arg_key>s</arg_key><arg_value>a</tool_call>", {"s": "a"}),
        (known.KIMI_K2, KIMI, {}),
        (known.PYTHONIC, "[f(s='a\\'\\x41\\d', a=(1, 2,),)]", {"s": "a'A\\d", "a": [1, 2]}),
        (known.PYTHONIC, '[f(s="""a "b"\nc""", o="")]', {"s": 'a "b"\nc', "o": ""}),
        (known.PYTHONIC, '[f(n="5", b="True", s=5)]', {"n": 5, "b": True, "s": "5"}),
        (known.PYTHONIC, " [f(s=San Juan, n=-1e3)]", {"s": "San Juan", "n": -1000.0}),
        (known.HARMONY, "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}", {}),
        (known.HARMONY, "<|channel|>analysis to=functions.f code<|message|>{}<|call|>", {}),
    ],
    ids=lambda value: value[-40:] if isinstance(value, str) else "",
)
def test_arguments_take_the_types_of_the_schema(calls, text, arguments):
    for pieces in ([text], [*text, ""]):
        wanted = [("f", json.dumps(arguments).replace("-1000.0", "-1e3"))]
        assert outcome(read(calls, pieces)) == ("", "", wanted, "tool_calls")


@pytest.mark.parametrize(
    ("calls", "text", "thought", "content", "count"),
    [
        (known.QWEN_XML, f"<think>Hm\n{xml(n=1)}", "Hm", "", 1),
        (known.QWEN_XML, f"<think>Hm{xml(n=1)}</think>{xml(n=1)}{xml(n=2)}", "Hm", "", 2),
        (known.QWEN_XML, "<think><tool_call><function=f> no</think>A", None, "A", 0),
        (known.QWEN_XML, f"So{xml()} and done", "", "Soand done", 1),
        (known.GLM47, "<tool_call>is a tag</tool_call>", "", None, 0),
        (known.PYTHONIC, "[1, 2] and [f()]", "", None, 0),
        (known.PYTHONIC, "[print(x=1)]", "", None, 0),
        (known.PYTHONIC, "[f('by position')]", "", None, 0),
        (known.PYTHONIC, "f()", "", None, 0),
        (known.DEEPSEEK_V32, "A <｜DSML｜function_calls> b", "", None, 0),
        (known.QWEN_XML, f"{unclosed(s='a')}\n{xml(s='b')}", "", "", 2),
        (known.QWEN_XML, f"{unclosed(s='a')}\nDone", "", "Done", 1),
        (known.PYTHONIC, '[f(s="x"), g(s="y")]', "", "", 2),
        (known.GLM47, f"<tool_call>f{' ' * 1100}</tool_call>", "", None, 0),
        (known.HARMONY, "No channel", "", None, 0),
        (known.HARMONY, "to", "", None, 0),
        (known.HARMONY, "<|channel|>final The answer is 4.", "", "The answer is 4.", 0),
        (known.HARMONY, f"<|channel|>final {'A' * 600}<|return|>", "", "A" * 600, 0),
        (known.HARMONY, f"<|channel|>analysis Hm{NEXT}<|channel|>final 4", "Hm", "4", 0),
        (known.HARMONY, f"<|channel|>analysis<|message|>Hm{NEXT}", "Hm", "", 0),
        (known.HARMONY, "<|channel|>final <|constrain|>json<|message|>{}<|return|>", "", "{}", 0),
        (
            known.HARMONY,
            f"<|channel|>analysis<|message|>Hm{NEXT}<|channel|>commentary<|message|>I look{NEXT}"
            " to=functions.f<|channel|>commentary<|message|>{}",
            *("Hm", "I look", 1),
        ),
        (known.HARMONY, "<|channel|>analysis to=python code<|message|>1 + 1", "1 + 1", "", 0),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_thought_content_and_calls_are_told_apart(calls, text, thought, content, count):
    """None stands for the text as it was written."""
    thought = text.removeprefix("<think>").partition("</think>")[0] if thought is None else thought
    for pieces in ([text], [*text, ""]):
        choice = read(calls, pieces)
        assert (choice.reasoning_content, len(choice.tool_calls)) == (thought, count)
        assert choice.text == (text if content is None else content)


def test_an_argument_keeps_its_type_if_another_form_of_the_object_lacks_it():
    forms = [{"properties": {"k": {"type": "string"}}}, {"properties": {"other": {}}}]
    assert argument_kinds({"anyOf": forms}, "k") == {"string"}
    assert argument_kinds({"anyOf": [*forms, {"properties": {"k": {}}}]}, "k") == ANY


def test_mistrals_own_id_is_kept_unless_it_is_taken():
    text = "[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{}" * 2
    first, second = (call.id for call in read(known.MISTRAL_WITH_IDS, [text]).tool_calls)
    assert first == "abcdefghi" != second and len(second) == 9
    again = read(known.MISTRAL_WITH_IDS, [text], past_ids=frozenset([first]))
    assert first not in {call.id for call in again.tool_calls}


def fragments_of(calls):
    layouts = [*calls.heads, *calls.tails, calls.before, calls.after]
    layouts += [*calls.arguments.starts, calls.arguments.end] if calls.arguments else []
    filled = [
        layout.replace("$name", "f").replace("$key", key).replace("$index", "0")
        for layout in layouts
        for key in "snaox"
    ]
    words = ["<think>", "</think>", "null", "12", "{}", "<|end|>", "<|channel|>analysis<|message|>"]
    return [*dict.fromkeys(filled), *MARKER.findall(calls.text), *words, *"<[](){}'\"\\, \nx"]


@pytest.mark.parametrize("calls", known.CALL_FORMATS, ids=lambda calls: calls.names[0])
def test_any_text_reads_the_same_in_any_chunks(calls):
    head = (calls.before + calls.heads[0]).replace("$name", "f").replace("$index", "0")
    head += calls.arguments.starts[0].replace("$key", "x") if calls.arguments else ""

    @settings(max_examples=100, deadline=None)
    @given(
        start=st.sampled_from(["", head, "<think>" + head]),
        rest=st.lists(st.sampled_from(fragments_of(calls)), max_size=10).map("".join),
        size=st.integers(1, 5),
        end=st.sampled_from(["stop", "length"]),
    )
    def check(start, rest, size, end):
        text = start + rest
        pieces = [text[i : i + size] for i in range(0, len(text) + 1, size)]
        assert outcome(read(calls, pieces, end=end)) == outcome(read(calls, [text], end=end))

    check()


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(VALUES, max_size=3), st.sampled_from([repr, ascii, json.dumps]))
def test_a_literal_means_what_it_means_to_python(value, spell):
    text, reader, pending, written = spell(value), LiteralReader(), "", ""
    for char in text:
        piece, used = reader.read(pending + char, 0)
        pending, written = (pending + char)[used:], written + piece
    meant = json.loads(text) if spell is json.dumps else ast.literal_eval(text)
    assert reader.ended and json.loads(written) == meant


@pytest.mark.parametrize(
    ("schema", "kinds"),
    [
        ({"type": "string", "nullable": True}, {"string", "null"}),
        ({"allOf": [{"type": ["integer", "string"]}, {"enum": [1, None]}]}, {"number"}),
        ({"oneOf": [{"const": True}, {"$ref": "#/$defs/a~1b/0"}]}, {"boolean", "array"}),
        ({"anyOf": [{"$ref": "#/properties/k"}] * 50}, ANY),
        ({"anyOf": [{}, {"type": "null"}]}, ANY),
        ({"oneOf": [True, {"type": "null"}]}, ANY),
        ({"anyOf": [False, {"type": "null"}]}, {"null"}),
        ({"type": "string", "anyOf": [{"minLength": 1}, {"const": ""}]}, {"string"}),
        ({"type": {"a": 1}, "enum": 1, "anyOf": 1, "$ref": "#/no/where"}, ANY),
    ],
)
def test_types_are_found_through_references_and_combinations(schema, kinds):
    parameters = {"properties": {"k": schema}, "$defs": {"a/b": [{"type": "array"}]}}
    assert argument_kinds(parameters, "k") == kinds
