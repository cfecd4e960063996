"""How a Messages request becomes a chat, and how a bad one is refused."""

import json

import pytest

from splitserve.core.errors import InvalidRequestError
from splitserve.router.api.anthropic.requests import read_request

KEPT = {"cache_control": {"type": "ephemeral"}}
KEPT_LONG = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
USE = {"type": "tool_use", "id": "1", "name": "look", "input": {"city": "Rome"}}
RESULT = {"type": "tool_result", "tool_use_id": "1", "content": "23"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
TOOL = {"name": "look", "input_schema": {"type": "object"}}
FORMAT = {"type": "json_schema", "schema": {"type": "object"}}
DEEP = json.loads('{"a":' * 70 + "1" + "}" * 70)


def text(words, **more):
    return {"type": "text", "text": words, **more}


def turn(role, *blocks, **more):
    return {"role": role, "content": list(blocks), **more}


GO = turn("user", text("Go"))


def read(*messages, generates=True, **more):
    body = {"max_tokens": 5, "messages": messages or [GO]} | more
    return read_request(json.dumps(body).encode(), set(), generates=generates)


def shown(*messages, **more):
    return [(each.role, each.content) for each in read(*messages, **more).chat.messages]


def test_an_assistants_turn_is_one_message_however_it_is_split():
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "another server's"}
    blocks = [thought, {"type": "redacted_thinking", "data": "x"}, text("A "), USE, text("call.")]
    for turns in ([turn("assistant", *blocks)], [turn("assistant", each) for each in blocks]):
        _, reply, result = read(GO, *turns, turn("user", RESULT)).chat.messages
        (call,) = reply.tool_calls
        assert (reply.content, reply.reasoning_content) == ("A call.", "Hm.")
        assert (call.id, call.function.name, call.function.arguments) == ("1", "look", USE["input"])
        assert (result.role, result.content, result.tool_call_id) == ("tool", "23", "1")


def test_results_come_before_the_users_text():
    empty = {"type": "tool_result", "tool_use_id": "2"}
    answers = [turn("user", text("Here:"), RESULT), turn("user", empty, text("Go on."))]
    expected = [("tool", "23"), ("tool", ""), ("user", "Here:\nGo on.")]
    assert shown(GO, turn("assistant", USE), *answers)[2:] == expected


def test_a_system_message_stays_in_its_place():
    messages = [turn("system", text("B")), GO, turn("system", text("C"))]
    assert shown(*messages, system="A") == [("system", "A\nB"), ("user", "Go\nC")]
    brief = [GO, turn("system", text("C"), clear_at="next_user_message")]
    assert shown(*brief) == [("user", "Go\nC")]
    assert shown(*brief, turn("assistant"), GO) == [
        ("user", "Go"),
        ("assistant", ""),
        ("user", "Go"),
    ]


def test_only_the_system_prompt_loses_its_billing_line():
    line = "x-anthropic-billing-header: cch=1;"
    assert shown(system=[text(line)]) == [("user", "Go")]
    assert shown(system=f"A\r\n{line}\r\nB")[0] == ("system", "A\r\nB")
    assert shown(turn("user", text(line))) == [("user", line)]


def test_text_documents_and_search_results_are_read():
    plain = {"type": "document", "title": "T", "source": {"type": "text", "data": "A"}}
    parts = {"type": "document", "source": {"type": "content", "content": [text("B"), text("C")]}}
    found = {"type": "search_result", "title": "U", "source": "S", "content": [text("D")]}
    assert shown(turn("user", plain, parts, found)) == [("user", "T\nA\nB\nC\nU\nS\nD")]


def test_cache_control_lands_on_the_message_that_has_the_block():
    result = RESULT | {"content": [text("23", **KEPT)]}
    messages = [GO, turn("assistant", USE), turn("user", result, text("More"))]
    system = [text("A", **KEPT_LONG), text("B", **KEPT)]
    chat, options = read(*messages, system=system, tools=[TOOL | KEPT_LONG], **KEPT)
    marks = [each.cache_control for each in (*chat.tools, *chat.messages, options)]
    assert [mark and mark.ttl for mark in marks] == ["1h", "1h", None, None, "5m", None, "5m"]


@pytest.mark.parametrize(
    ("more", "variables"),
    [
        ({}, {"enable_thinking": False}),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"enable_thinking": True}),
        ({"chat_template_kwargs": {"enable_thinking": True}}, {"enable_thinking": True}),
        (
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}},
            {"enable_thinking": True, "reasoning_effort": "high"},
        ),
        (
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}},
            {"enable_thinking": False},
        ),
    ],
)
def test_thinking_reaches_the_template(more, variables):
    assert read(**more).chat.template_variables == variables


def test_sampling_and_a_tools_examples_are_passed_on():
    tool = TOOL | {"description": "Looks.", "input_examples": [{"city": "京都"}], "strict": True}
    chat, options = read(tools=[tool], top_k=3, top_p=0.5, seed=7, stop_sequences=["."])
    assert (options.top_k, options.top_p, options.seed, options.stop) == (3, 0.5, 7, ["."])
    assert chat.tools[0].function.description == 'Looks.\nExample inputs:\n{"city": "京都"}'
    assert chat.constrains_calls


def test_an_empty_message_from_the_user_does_not_continue_the_reply_before_it():
    chat = read(turn("user", text("Hi")), turn("assistant", text("Yo")), turn("user")).chat
    assert chat.opens_a_reply and [each.content for each in chat.messages] == ["Hi", "Yo", ""]


def test_only_a_final_assistant_message_with_text_is_continued():
    assert read(GO, turn("assistant", text("So"))).chat.continue_final_message
    assert read(GO, {"role": "assistant", "content": ""}).chat == read(GO).chat
    assert read(GO, turn("assistant", USE), generates=False, max_tokens=None).chat.opens_a_reply


PDF = {"type": "document", "source": {"type": "base64", "data": ""}}
CITED = {"type": "document", "source": {"type": "text", "data": ""}, "citations": {"enabled": True}}
MANY = {"a": [0] * 70_000}
PREFILL = [GO, turn("assistant", text("{"))]
REFUSED = [
    ({"max_tokens": None}, "max_tokens: Field required"),
    ({"max_tokens": -1}, "max_tokens: must be greater"),
    ({"messages": "Go"}, "messages: must be a valid list"),
    ({"messages": ["Go"]}, "messages[0]: must be an object"),
    ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role: must be"),
    ({"messages": [{"role": "user", "content": 1}]}, "messages[0].content: must be text or a list"),
    ({"messages": [turn("user")]}, "messages: it needs a user message"),
    ({"messages": [turn("user", {"type": "text"})]}, "messages[0].content[0].text: Field required"),
    ({"messages": [turn("user", IMAGE)]}, "messages[0].content[0]: a block of the type 'image'"),
    ({"messages": [turn("user", USE)]}, "messages[0].content[0]: a block of the type 'tool_use'"),
    ({"messages": [turn("user", PDF)]}, "messages[0].content[0].source: a document from"),
    ({"messages": [turn("user", CITED)]}, "messages[0].content[0].citations: replies have no"),
    (
        {"messages": [turn("user", RESULT | {"content": [IMAGE]})]},
        "messages[0].content[0].content[0]: a block of the type 'image'",
    ),
    ({"messages": [GO, turn("assistant", USE)]}, "messages[1].content: a tool_use needs a"),
    (
        {"messages": [GO, turn("assistant", USE | {"input": DEEP}), GO]},
        "messages[1].content[0].input: it is nested too deeply",
    ),
    (
        {"system": "A", "messages": [GO, turn("assistant", USE | {"input": MANY}), GO]},
        "messages[1].content: it has over the limit",
    ),
    ({"system": [IMAGE]}, "system[0]: a block of the type 'image'"),
    ({"system": [text("A", cache_control={"ttl": 5})]}, "system[0].cache_control.ttl: must be"),
    (
        {"tools": [{"type": "web_search_20250305", "name": "web_search", "max_uses": 1}]},
        "tools[0]: a tool of the type 'web_search_20250305' is not supported",
    ),
    ({"tools": [{"name": "look"}]}, "tools[0].input_schema: Field required"),
    ({"tools": [TOOL | {"name": "a<b"}]}, "tools[0].name: it cannot have '<'"),
    ({"tools": [TOOL, TOOL]}, "tools: two are named 'look'"),
    ({"tool_choice": {"type": "any"}}, "tool_choice: a call is required"),
    ({"tool_choice": {"type": "tool"}}, "tool_choice: the type tool needs a name"),
    ({"tool_choice": {"type": "tool", "name": "x"}}, "tool_choice: no tool is named 'x'"),
    ({"tool_choice": "auto"}, "tool_choice: must be a valid dictionary"),
    ({"stop_sequences": [""]}, "stop_sequences[0]: String should have at least 1"),
    ({"stop": ["."]}, "stop: this parameter is not supported; use stop_sequences"),
    ({"n": 2}, "n: this parameter is not supported"),
    ({"mcp_servers": [{}]}, "mcp_servers: this parameter is not supported"),
    ({"max_token": 2}, "max_token: no such parameter; did you mean max_tokens?"),
    ({"output_format": FORMAT, "output_config": {"format": FORMAT}}, "output_format: set it or"),
    ({"messages": PREFILL, "output_config": {"format": FORMAT}}, "output_config.format: it shapes"),
]


@pytest.mark.parametrize(("more", "start"), REFUSED, ids=[start for _, start in REFUSED])
def test_a_refusal_names_the_clients_own_field(more, start):
    with pytest.raises(InvalidRequestError) as refusal:
        read(**more)
    assert str(refusal.value).startswith(start)


def slots(value):
    """Each container in a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


def test_any_value_in_any_place_is_read_or_refused():
    thought = {"type": "thinking", "thinking": "", "signature": "splitserve:SG0u"}
    document = {"type": "document", "source": {"type": "content", "content": [text("A", **KEPT)]}}
    body = {
        "system": [text("A", **KEPT)],
        "messages": [
            turn("user", document | {"citations": {"enabled": False}}),
            turn("assistant", thought, USE),
            turn("user", RESULT | {"content": [text("23")], "is_error": False}),
        ],
        "tools": [TOOL | KEPT | {"type": "custom", "input_examples": [{}]}],
        "tool_choice": {"type": "tool", "name": "look"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "low", "format": FORMAT},
        "chat_template_kwargs": {"style": "brief"},
    }
    body = json.loads(json.dumps(body))  # so that no two places share a value
    assert read(**body).chat.messages[2].reasoning_content == "Hm."
    odd = [None, True, -1, 1e300, "", "é\ud83d", "splitserve:é", [], [None], [[]], {}, DEEP]
    for parent, key in slots(body):
        right = parent[key]
        for parent[key] in [*odd, {"type": []}]:
            try:
                read(**body)
            except InvalidRequestError as error:
                assert str(error).startswith(error.field) and error.field in body
        parent[key] = right
