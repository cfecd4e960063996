"""What SDKs and agent frameworks send reaches the template in the form that it expects."""

import asyncio
import json
from pathlib import Path

import pytest

from splitserve.core.errors import ContextLengthError, InvalidRequestError, StartupError
from splitserve.core.requests.chat import Chat
from splitserve.core.requests.sampling import MAX_TOKEN_IDS, parse
from splitserve.router.admission.prompts import ModelLimits, tokenize
from splitserve.text.chat_template import ChatTemplate
from splitserve.text.tokenizer import Tokenizer
from support.checkpoints import CHAT_TEMPLATE, byte_tokenizer

ASK = {"role": "user", "content": "Hi"}
HINT = {"cache_control": {"type": "ephemeral"}}
TOOL = {"type": "function", "function": {"name": "f"}}
BIG = {"enum": [1] * 65_536}
DUMP = "{{ {'messages': messages, 'tools': tools} | tojson }}{# <tool_call> #}"
ONE_CALL = (
    "{# tools, <tool_call> #}{% for m in messages %}{% if m.tool_calls %}"
    "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call only') }}{% endif %}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments.key }}{% endfor %}"
    "{% else %}{{ m.content }}{% endif %};{% endfor %}"
)


def render(source, *messages, **fields):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = source
    chat = parse(Chat, {"messages": [*messages], **fields})
    return ChatTemplate(tokenizer).render(chat)[0]


def seen(*messages, source=DUMP, **fields):
    return json.loads(render(source, *messages, **fields))


def calls(*ids, arguments="{}"):
    made = [{"id": i, "function": {"name": f"f{i}", "arguments": arguments}} for i in ids]
    return {"role": "assistant", "tool_calls": made}


def result(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": f"r{call_id}"}


@pytest.mark.parametrize(
    "message",
    [
        {"content": [{"type": "output_text", "text": "No", "annotations": []}]},
        {"content": [{"type": "input_text", "text": "No", **HINT}], **HINT},
        {"content": [{"type": "refusal", "refusal": "No"}]},
        {"content": ["No"], "function_call": None, "refusal": None, "tool_calls": []},
        {"content": None, "refusal": "No"},
    ],
)
def test_each_form_of_text_is_the_content(message):
    (shown,) = seen({"role": "assistant", **message})["messages"]
    assert shown["content"] == "No" and shown.keys() <= {"role", "content", "refusal"}


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        *((nothing, {}) for nothing in (None, "null", "", " \n")),
        ('{"a": "one\ntwo\t"}', {"a": "one\ntwo\t"}),
        ('{"\\udc00": ["\\ud83d", "\\ud83d\\ude42"]}', {"\ufffd": ["\ufffd", "🙂"]}),
        ('{"a": "cut', '{"a": "cut'),
    ],
)
def test_past_arguments_become_an_object(sent, meant):
    (message,) = seen(calls("1", arguments=sent))["messages"]
    assert message["tool_calls"][0]["function"]["arguments"] == meant


def test_a_thinking_part_is_the_reasoning():
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "No"}]
    (shown,) = seen({"role": "assistant", "content": parts})["messages"]
    assert (shown["reasoning_content"], shown["content"]) == ("Hm", "No")


def test_a_history_of_legacy_functions_is_one_of_tools():
    call = {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": 1}'}}
    asked, answered = seen(call, {"role": "function", "name": "f", "content": "2"})["messages"]
    function = {"name": "f", "arguments": {"a": 1}}
    assert asked["tool_calls"] == [{"type": "function", "function": function}]
    assert answered == {"role": "tool", "name": "f", "content": "2"}


def test_unknown_keys_of_tools_are_noted_and_not_shown():
    function = {"name": "查询 时间", **HINT}
    tools = [{"function": function | {"examples": []}, "vendor": 1, **HINT}]
    fields = {"tools": tools, "tool_choice": {"function": function, "mode": "x"}}
    assert seen(ASK, **fields)["tools"] == [{"type": "function", "function": {"name": "查询 时间"}}]
    parse(Chat, {"messages": [ASK], **fields}, ignored := set())
    assert ignored == {"examples", "vendor", "mode"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": [ASK | {"content": [{"type": "image_url"}]}]}, "not 'image_url'"),
        ({"messages": [ASK | {"content": [{"type": "input_audio"}]}]}, "not 'input_audio'"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "name: it cannot have '\"' at place 2"),
        ({"tools": [{"function": {"name": "f", "paramters": {}}}]}, "did you mean parameters"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot go with"),
        ({"messages": [calls("1", "2", arguments={"a": [1] * 40_000})]}, "65,536 JSON values"),
        ({"messages": [calls("1", arguments=str([1] * 500_000))]}, "65,536 JSON values"),
        ({"tools": [{"function": {"name": "f", "parameters": BIG}}]}, "tools: .* 65,536 JSON"),
        ({"documents": [BIG]}, "documents: .* 65,536 JSON"),
        ({"chat_template_kwargs": BIG}, "chat_template_kwargs: .* 65,536 JSON"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, message):
    with pytest.raises(InvalidRequestError, match=message):
        parse(Chat, {"messages": [ASK]} | fields)


@pytest.mark.parametrize(
    ("fields", "end"),
    [
        ({}, "One,</s>assistant: "),
        ({"add_generation_prompt": False}, "One,</s>"),
        ({"continue_final_message": True}, "One,"),
        ({"continue_final_message": True, "add_generation_prompt": False}, "One,"),
        ({"chat_template_kwargs": {"continue_final_message": True}}, "One,"),
    ],
)
def test_a_prompt_opens_a_reply_or_continues_one(fields, end):
    begun = {"role": "assistant", "content": "One,"}
    assert render(CHAT_TEMPLATE, ASK, begun, **fields).endswith(end)


def test_effort_and_documents_are_variables_of_the_template():
    source = "{{ reasoning_effort | default('medium') }}{% for d in documents or [] %} {{ d.text }}"
    source += "{% endfor %}"
    fields = {"reasoning_effort": "low", "documents": [{"text": "A"}]}
    assert (render(source, ASK), render(source, ASK, **fields)) == ("medium", "low A")
    assert render(CHAT_TEMPLATE, ASK, **fields) == render(CHAT_TEMPLATE, ASK)


def test_an_effort_of_none_switches_thinking_off_unless_the_client_says_otherwise():
    source, own = "{{ enable_thinking }}", {"chat_template_kwargs": {"enable_thinking": True}}
    assert [render(source, ASK, reasoning_effort=e) for e in (None, "none", "low")] == [
        "",
        "False",
        "True",
    ]
    assert render(source, ASK, reasoning_effort="none", **own) == "True"


def test_past_arguments_with_a_raw_newline_may_hold_any_number():
    function = {"name": "f", "arguments": '{"a": "\n", "b": 123456789012345678901234}'}
    called = {"role": "assistant", "tool_calls": [{"function": function}]}
    assert Chat.model_validate({"messages": [called]}).count_chars() > 20


def test_mistral_gets_ids_of_nine_letters_and_digits_that_still_pair():
    def ids(*history):
        messages = seen(*history, source=DUMP.replace("<tool_call>", "[TOOL_CALLS]"))["messages"]
        return [c["id"] for c in messages[0]["tool_calls"]], [
            m["tool_call_id"] for m in messages[1:]
        ]

    given = ["call_0123456789abcdef", "toolu_0123456789abcdef", "1", "abc123XYZ", "", None]
    made, answered = ids(calls(*given), *map(result, given))
    assert made == answered and len({*made}) == 6 and made[3] == "abc123XYZ"
    assert all(len(i) == 9 and i.isalnum() for i in made)
    assert ids(calls(*given))[0] == made


def test_tools_are_refused_where_calls_could_not_be_read():
    with pytest.raises(InvalidRequestError, match=r"tools: .* no format .* --tool-call-parser"):
        render("{{ tools }}<invocation>", ASK, tools=[TOOL])


def test_two_calls_become_two_turns_only_where_the_template_takes_one():
    history = [ASK, calls("1", "2"), result("2"), result("1"), ASK]
    assert render(ONE_CALL, *history, tools=[TOOL]) == "Hi;f1;r1;f2;r2;Hi;"
    assert render(ONE_CALL.replace("> 1", "> 9"), *history) == "Hi;f1f2;r2;r1;Hi;"


@pytest.mark.parametrize(
    ("max_model_len", "chars", "amount"),
    [(10, 51, "51 characters"), (MAX_TOKEN_IDS, MAX_TOKEN_IDS, "1,048,577 tokens")],
)
def test_far_too_much_text_is_a_context_overflow(tiny, max_model_len, chars, amount):
    limits = ModelLimits(vocab_size=300, max_model_len=max_model_len, long_input_tokens=1)
    with pytest.raises(ContextLengthError, match=f"prompt has {amount}"):
        asyncio.run(tokenize("x" * chars, Tokenizer(Path(tiny)), limits))


@pytest.mark.parametrize("text", ["part.text", "part['text'].strip()"], ids=["drops", "raises"])
def test_a_template_that_reads_only_parts_is_given_parts(text):
    source = "{% for m in messages %}{% for part in m.content %}{{ TEXT }}{% endfor %};{% endfor %}"
    source, begun = source.replace("TEXT", text), {"role": "assistant", "content": "Well"}
    assert render(source, ASK, begun, ASK) == "Hi;Well;Hi;"
    assert render(source, ASK, begun, continue_final_message=True) == "Hi;Well"


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_the_processors_template_serves_where_the_tokenizer_has_none(tmp_path, name):
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / name).write_text(json.dumps({"chat_template": "[{{ messages[0].content }}]"}))
    chat = parse(Chat, {"messages": [ASK]})
    assert Tokenizer(tmp_path).template.render(chat)[0] == "<s>user: Hi</s>assistant: "
    (tmp_path / "chat_template.jinja").unlink()
    assert Tokenizer(tmp_path).template.render(chat)[0] == "[Hi]"
    (tmp_path / name).write_text(json.dumps({"chat_template": "{% for"}))
    with pytest.raises(StartupError, match=f"{name} is cut short"):
        Tokenizer(tmp_path)
