"""Reasoning, content and calls come out the same however the text is cut."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.core.outputs import Chunk, join_chunks
from splitserve.text.formats.known import HERMES, LLAMA3, MISTRAL_LIST, MISTRAL_NAMED
from splitserve.text.markup import Markup
from splitserve.text.markup_reader import MarkupReader

TOOLS = {"add": None, "now": None}
ARGUMENTS = '{"a": {"b": "}\\" </tool_call>"}}'
CALL = f'<tool_call>\n{{"name": "add", "arguments": {ARGUMENTS}}}\n</tool_call>'
UNKNOWN = 'So <tool_call>{"name": "rm", "arguments": {}}</tool_call>'
OBJECT = f'{{"name": "add", "arguments": {ARGUMENTS}}}'
DRAFT = 'I write <tool_call>{"name": "add", "arguments": {...}}</tool_call> later.'
ADD, NOW = ("add", ARGUMENTS), ("now", ARGUMENTS)
RECORD = '{"name": "Ada", "parameters": {"w": 1}, "age": 3}'
UNCLOSED = '<tool_call>\n{"name": "add"\n'
TWICE = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call></think>'
TWICE += '<tool_call>{"name": "add", "arguments": {"b":2,"a":1}}</tool_call>'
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
    ("none", HERMES, UNKNOWN, "", "So", [("rm", "{}")]),
    ("none", HERMES, "<tool_call> no JSON", "", "<tool_call> no JSON", []),
    ("none", HERMES, "<think>no</think>", "", "<think>no</think>", []),
    ("possible", HERMES, f"<think>\nHm, {CALL}\n</think>\n\nFour", "Hm,", "Four", [ADD]),
    ("possible", HERMES, f"<think>Hm\n{CALL}\n{CALL.replace('add', 'now')}", "Hm", "", [ADD, NOW]),
    ("begun", HERMES, f"{CALL}</think>{CALL}{CALL.replace('add', 'now')}", "", "", [ADD, NOW]),
    ("begun", HERMES, f"{DRAFT}</think>Four", DRAFT, "Four", []),
    ("begun", HERMES, 'Use <tool_call>{"a</think>Four', 'Use <tool_call>{"a', "Four", []),
    ("none", HERMES, f"<tool_call>[{OBJECT}, {OBJECT}]</tool_call>", "", "", [ADD] * 2),
    ("none", HERMES, f"<tool_call>{OBJECT}\n{OBJECT}}}</tool_call>", "", "", [ADD] * 2),
    ("none", HERMES, f"<tool_call>{OBJECT[:-1]}</tool_call>", "", "", [ADD]),
    ("none", HERMES, f'<tool_call>{{"function": {OBJECT}}}</tool_call>', "", "", [ADD]),
    ("none", HERMES, '<tool_call>{"name": "now", "arguments": null}', "", "", [("now", "{}")]),
    (
        "none",
        HERMES,
        '<tool_call>{"arguments": {"a": "京都\n\\u00f6\\ud83d"}, "name": "查询"}</tool_call>',
        "",
        "",
        [("查询", '{"a": "京都\\nö\\ud83d"}')],
    ),
    ("none", MISTRAL_LIST, f"Sure.[TOOL_CALLS] [{OBJECT}, {OBJECT}]", "", "Sure.", [ADD] * 2),
    ("none", MISTRAL_LIST, f'[TOOL_CALLS][{OBJECT[:-1]}, "id": "abc123def"}}]', "", "", [ADD]),
    ("none", MISTRAL_LIST, "A [list] and[TOOL_CALLS] no call", "", "A [list] and no call", []),
    ("none", MISTRAL_NAMED, f"[TOOL_CALLS]add[ARGS]{ARGUMENTS}" * 2, "", "", [ADD] * 2),
    ("none", MISTRAL_NAMED, f"[TOOL_CALLS]add[CALL_ID]abc123def[ARGS]{ARGUMENTS}", "", "", [ADD]),
    ("none", LLAMA3, '{"name": "rm", "parameters": {}}', "", "", [("rm", "{}")]),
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
    ("none", LLAMA3, RECORD, "", RECORD, []),
    ("none", HERMES, UNCLOSED, "", UNCLOSED, []),
    ("none", HERMES, "The tag is <tool_call>", "", "The tag is <tool_call>", []),
    ("begun", HERMES, TWICE, "", "", [("add", '{"a": 1, "b": 2}')]),
    ("none", LLAMA3, 'Try {"name": "now"}', "", 'Try {"name": "now"}', []),
]


def read(markup, pieces, finish_reason="stop"):
    reader, chunks = MarkupReader(markup), [Chunk(text=piece, token_ids=[]) for piece in pieces]
    last = chunks[-1]
    last.finish_reason, last.usage, last.route = finish_reason, "usage", "route"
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


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (HERMES, f"{CALL}\n{CALL}"),
        (HERMES, '<tool_call>\n{"arguments": {"a": 1}, "name": "add"}\n</tool_call>'),
        (LLAMA3, '{"name": "add", "parameters": {"a": 1}}; {"name": "now", "parameters": {}}'),
        (LLAMA3, '{"type": "function", "name": "add", "parameters": {"a": 1}}'),
        (MISTRAL_LIST, f'[TOOL_CALLS] [{OBJECT[:-1]}, "id": "abc123def"}}, {OBJECT}]'),
        (MISTRAL_NAMED, f"[TOOL_CALLS]add[CALL_ID]abc123def[ARGS]{ARGUMENTS}" * 2),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_call_cut_anywhere_leaves_no_markup(calls, text):
    markup = Markup("possible", calls, TOOLS, constrained=True)
    whole = read(markup, [text])[2]
    for end in range(1, len(text)):
        for pieces in ([text[:end]], [*text[:end]]):
            thought, content, made, finish_reason = read(markup, pieces, "length")
            assert (thought, content, finish_reason) == ("", "", "length"), text[:end]
            for (name, arguments), meant in zip(made, whole, strict=False):
                assert name == meant[0] and meant[1].startswith(arguments)


@pytest.mark.parametrize(
    ("calls", "text"), [(HERMES, "1 <"), (LLAMA3, '{"name": "Ad'), (MISTRAL_LIST, "See [")]
)
def test_cut_text_that_is_no_call_is_kept(calls, text):
    assert read(Markup("none", calls, TOOLS), [text], "length")[1] == text


def test_a_call_is_read_after_llamas_tag_where_special_tokens_are_kept():
    pieces = ["<|python_tag|>", '{"name": "now", ', '"parameters": {}}']
    assert read(Markup("none", LLAMA3, TOOLS), pieces) == ("", "", [("now", "{}")], "tool_calls")


def test_under_a_grammar_a_call_in_the_thought_is_only_a_draft():
    markup = Markup("begun", HERMES, TOOLS, constrained=True)
    assert read(markup, [f"{UNKNOWN}</think>{CALL}"]) == (UNKNOWN, "", [ADD], "tool_calls")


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
FRAGMENTS += ["[", "]", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "add[ARGS]{", "{}}"]


@settings(max_examples=1000)
@given(
    reasoning=st.sampled_from(["none", "possible", "begun"]),
    calls=st.sampled_from([HERMES, LLAMA3, MISTRAL_LIST, MISTRAL_NAMED]),
    text=st.lists(st.sampled_from(FRAGMENTS), max_size=10).map("".join),
    size=st.integers(1, 9),
    end=st.sampled_from(["stop", "length"]),
)
def test_any_text_reads_the_same_in_any_chunks(reasoning, calls, text, size, end):
    markup = Markup(reasoning, calls, TOOLS)
    pieces = [text[i : i + size] for i in range(0, len(text) + 1, size)]
    assert read(markup, pieces, end) == read(markup, [text], end)


def test_arguments_stream_before_the_call_has_ended():
    chunk = Chunk(text='<tool_call>\n{"name": "add", "arguments": {"a": 1', token_ids=[])
    MarkupReader(Markup("none", HERMES, TOOLS)).read(chunk)
    assert [(call.name, call.arguments) for call in chunk.tool_calls] == [("add", '{"a": 1')]
