"""Reasoning, content and calls come out the same however the text is cut."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.outputs import Chunk, join_chunks
from splitserve.router.markup import HERMES, LLAMA3, Markup
from splitserve.router.markup_reader import MarkupReader

TOOLS = frozenset(["add", "now"])
ARGUMENTS = '{"a": {"b": "}\\" </tool_call>"}}'
CALL = f'<tool_call>\n{{"name": "add", "arguments": {ARGUMENTS}}}\n</tool_call>'
UNKNOWN = 'So <tool_call>{"name": "rm", "arguments": {}}</tool_call>'
CASES = [
    # reasoning, format, text; then the thought, the content and the calls
    ("none", HERMES, " Plain <tool text \n", "", " Plain <tool text \n", []),
    ("none", HERMES, CALL, "", "", [("add", ARGUMENTS)]),
    ("none", HERMES, f"Sure.\n{CALL}\n{CALL}", "", "Sure.", [("add", ARGUMENTS)] * 2),
    (
        "none",
        HERMES,
        '<tool_call>{"arguments": {"a": 1}, "name": "add"}',
        "",
        "",
        [("add", '{"a": 1}')],
    ),
    ("none", HERMES, '<tool_call>{"name": "now"}</tool_call> Done', "", "Done", [("now", "{}")]),
    ("none", HERMES, '<tool_call>{"name": "add", "arguments": {"a', "", "", [("add", '{"a')]),
    ("none", HERMES, CALL.replace("}\n", ', "id": {}}\n'), "", "", [("add", ARGUMENTS)]),
    ("begun", HERMES, "Hm</think>\n\n yes", "Hm", " yes", []),
    ("none", HERMES, UNKNOWN, "", UNKNOWN, []),
    ("none", HERMES, "<tool_call> no JSON", "", "<tool_call> no JSON", []),
    ("none", HERMES, "<think>no</think>", "", "<think>no</think>", []),
    ("possible", HERMES, f"<think>\nHm, {CALL}\n</think>\n\nFour", f"Hm, {CALL}", "Four", []),
    ("possible", HERMES, " <thing> <think>", "", " <thing> <think>", []),
    ("begun", HERMES, f"Hm</think>\n{CALL}", "Hm", "", [("add", ARGUMENTS)]),
    ("begun", HERMES, "Cut short </thi", "Cut short </thi", "", []),
    ("none", LLAMA3, '{"name": "add", "parameters": {"a": 1}}', "", "", [("add", '{"a": 1}')]),
    (
        "none",
        LLAMA3,
        '{"name": "now", "parameters": {}}; {"name": "now"}',
        "",
        "",
        [("now", "{}")] * 2,
    ),
    ("none", LLAMA3, '{"name": "Ada"} is JSON', "", '{"name": "Ada"} is JSON', []),
    ("none", LLAMA3, 'Try {"name": "now"}', "", 'Try {"name": "now"}', []),
]


def read(markup, pieces):
    reader, chunks = MarkupReader(markup), [Chunk(text=piece, token_ids=[]) for piece in pieces]
    last = chunks[-1]
    last.finish_reason, last.usage, last.route = "stop", "usage", "route"
    for chunk in chunks:
        reader.read(chunk)
    (choice,) = join_chunks(chunks).choices
    assert len({call.id for call in choice.tool_calls}) == len(choice.tool_calls)
    return (
        choice.reasoning_content,
        choice.text,
        [(c.name, c.arguments) for c in choice.tool_calls],
        choice.finish_reason,
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[2][:30])
def test_known_texts_whole_and_by_the_character(case):
    reasoning, calls, text, *wanted = case
    wanted.append("tool_calls" if wanted[2] and wanted[2][-1][1].endswith("}") else "stop")
    for pieces in ([text], [*text, ""]):
        assert [*read(Markup(reasoning, calls, TOOLS), pieces)] == wanted


FRAGMENTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<",
    " ",
    "\n",
    "x",
    "{",
    "}",
    '"',
]
FRAGMENTS += [
    '{"name": "add", "arguments": {',
    '{"name": "rm", "arguments": {',
    '{"name": "now"}',
    ";",
    ",",
]


@settings(max_examples=1000)
@given(
    reasoning=st.sampled_from(["none", "possible", "begun"]),
    calls=st.sampled_from([HERMES, LLAMA3]),
    text=st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join),
    size=st.integers(1, 9),
)
def test_any_text_reads_the_same_in_any_chunks(reasoning, calls, text, size):
    markup = Markup(reasoning, calls, TOOLS)
    assert read(markup, [text[i : i + size] for i in range(0, len(text) + 1, size)]) == read(
        markup, [text]
    )


def test_arguments_stream_before_the_call_has_ended():
    chunk = Chunk(text='<tool_call>\n{"name": "add", "arguments": {"a": 1', token_ids=[])
    MarkupReader(Markup("none", HERMES, TOOLS)).read(chunk)
    assert [(call.name, call.arguments) for call in chunk.tool_calls] == [("add", '{"a": 1')]


@pytest.mark.parametrize(
    ("reasoning", "thought", "rest"),
    [
        ("none", "", "Hi"),
        ("possible", " <th", "e"),
        ("possible", "<think>Hm</think", "> Hi"),
        ("begun", f"Hm {CALL} so</think", ">"),
    ],
)
def test_the_reader_knows_the_moment_that_reasoning_ends(reasoning, thought, rest):
    reader, seen = MarkupReader(Markup(reasoning, HERMES, TOOLS)), []
    for char in thought + rest:
        reader.read(Chunk(text=char, token_ids=[]))
        seen.append(reader.in_reasoning)
    assert seen == [True] * len(thought) + [False] * len(rest)
