"""The settings that replace a model's template and formats, and histories that templates need."""

import json
from pathlib import Path

import pytest

from splitserve.config import load_config
from splitserve.config.chat import ChatSettings
from splitserve.core.errors import StartupError
from splitserve.core.requests.chat import Chat
from splitserve.text.formats import known
from splitserve.text.tokenizer import Tokenizer
from support.checkpoints import CHAT_TEMPLATE
from support.formats import FAMILIES, Model, accepts, model_of, tokenizer_for

ASK = {"role": "user", "content": "Hi"}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
EACH = "{% for m in messages %}BODY;{% endfor %}"


def configured(file=None, **flags):
    """As a router gets them from `up`."""
    return load_config({}, environ=load_config(flags, file, environ={}).to_environment())


def prompt(template, *messages, settings=None, **fields):
    chat = Chat(messages=[*messages], **fields)
    return Model(template, settings=settings).template.render(chat)[0]


def called(*ids, **keys):
    calls = [{"id": i, "function": {"name": "f", "arguments": {"a": 1}}} for i in ids]
    return {"role": "assistant", "tool_calls": calls, **keys}


def result(call_id, text="Done"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


@pytest.mark.parametrize("form", ["itself", "a file", "a file from Windows"])
def test_a_given_template_replaces_the_models(tiny, tmp_path, form):
    given = "{% for m in messages %}\n[{{ m.content }}]\n{% endfor %}"
    if form != "itself":
        text = "\ufeff" + given.replace("\n", "\r\n") if "Windows" in form else given
        (given := tmp_path / "own.jinja").write_bytes(text.encode())
    tokenizer = Tokenizer(Path(tiny), configured(chat_template=str(given)))
    assert tokenizer.template.render(Chat(messages=[ASK]))[0] == "[Hi]\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*own.jinja: No such file"),
        (b"", "must hold a Jinja template"),
        ("{{ a }}".encode("utf-16"), "not in UTF-8"),
        (b"\n{% for", "own.jinja is cut short or not valid: line 2"),
    ],
)
def test_a_bad_template_is_refused_at_the_start(tiny, tmp_path, content, message):
    if content is not None:
        (tmp_path / "own.jinja").write_bytes(content)
    with pytest.raises(StartupError, match=message):
        Tokenizer(Path(tiny), configured(chat_template=str(tmp_path / "own.jinja")))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tool_call_parser": "granite"}, "auto or one of deepseek_v3, .* hermes, "),
        ({"reasoning_parser": "hermes"}, "auto or one of deepseek_r1, "),
        ({"chat_template": "${TEMPLATE}"}, "nothing expands a placeholder"),
        ({"default_chat_template_kwargs": "[1]"}, "dictionary"),
    ],
)
def test_a_bad_setting_is_refused_with_what_it_takes(flags, message):
    with pytest.raises(StartupError, match=message):
        configured(**flags)


def test_default_variables_keep_their_types_and_yield_to_a_requests(tmp_path):
    (file := tmp_path / "settings.yaml").write_text(
        "default_chat_template_kwargs: {enable_thinking: False, depth: 2, tone: dry}"
    )
    wanted = {"enable_thinking": False, "depth": 2, "tone": "dry"}
    by_flag = configured(default_chat_template_kwargs=json.dumps(wanted | {"tone": "1"}))
    assert by_flag.default_chat_template_kwargs == wanted | {"tone": "1"}
    settings, source = configured(file), "{{ [thinking, depth, tone] }}"
    assert prompt(source, ASK, settings=settings) == "[False, 2, 'dry']"
    own = {"chat_template_kwargs": {"depth": 3}, "reasoning_effort": "low"}
    assert prompt(source, ASK, settings=settings, **own) == "[True, 3, 'dry']"
    with pytest.raises(StartupError, match="tokenize is not a variable"):
        prompt(source, ASK, settings=ChatSettings(default_chat_template_kwargs={"tokenize": 1}))


@pytest.mark.parametrize(
    ("family", "names", "calls", "thoughts"),
    [
        ("hermes", {"tool_call_parser": "qwen3_coder"}, known.QWEN_XML, known.THINK_TAGS),
        ("hermes", {"reasoning_parser": "mistral"}, known.HERMES, known.MISTRAL_THINK),
        ("hermes", {"tool_call_parser": "openai"}, known.HARMONY, known.HARMONY_CHANNELS),
        ("mistral ids", {"tool_call_parser": "mistral"}, known.MISTRAL_WITH_IDS, None),
        ("glm 4.7", {"tool_call_parser": "glm45"}, known.GLM47, known.THINK_TAGS),
        ("llama json", {"tool_call_parser": "glm45"}, known.GLM45, None),
    ],
)
def test_a_name_overrides_the_template(family, names, calls, thoughts):
    traits = Model(FAMILIES[family].template, settings=ChatSettings(**names)).template.traits
    assert (traits.calls, traits.thoughts) == (calls, thoughts)


def test_a_template_that_only_borrows_an_opener_has_no_known_format():
    source = FAMILIES["minimax"].template.replace("minimax:", "")
    assert Model(source).template.traits.calls is None


@pytest.mark.parametrize("calls", known.CALL_FORMATS, ids=lambda calls: calls.names[0])
def test_a_template_without_tools_has_them_spelled_out_in_any_format(calls):
    model = Model(CHAT_TEMPLATE, settings=ChatSettings(tool_call_parser=calls.names[0]))
    ask = {"tools": [{"function": {"name": "f", "parameters": {"additionalProperties": True}}}]}
    first, markup = model.prompt([ASK], **ask)
    second, _ = model.prompt([ASK, called("abcdefghi"), result("abcdefghi")], **ask)
    assert second[: len(first)] == first
    reply = second[len(first) : second.index(model.encode("</s>")[0], len(first))]
    assert [call.arguments for call in model.read(markup, reply)[0].tool_calls] == ['{"a": 1}']
    assert accepts(model.matcher([ASK], tool_choice="required", **ask), reply)


def test_spelled_out_results_share_one_turn_of_the_user():
    history = [ASK, called("1", "2"), result("1", "Rain"), result("2", "Sun")]
    text = prompt(CHAT_TEMPLATE, *history, tools=TOOLS)
    assert "answer the user in plain words" in text.partition("</s>")[0]
    assert text.count("user: ") == 2 and text.index("Rain") < text.index("Sun")


@pytest.mark.parametrize("sent", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize(
    "body",
    [
        *(f"[THINK]{{{{ m.{key} }}}}" for key in ("reasoning_content", "reasoning", "thinking")),
        "{% for part in m.content if part.thinking %}[THINK]{{ part.thinking }}{% endfor %}",
    ],
)
def test_a_past_thought_reaches_the_template_where_it_looks(sent, body):
    assert "[THINK]Hm" in prompt(EACH.replace("BODY", body), ASK, called("1", **{sent: "Hm"}))


def test_words_beside_a_call_join_the_thought_where_the_template_takes_only_one():
    guard = "{% for m in messages if m.content and m.thinking and m.tool_calls %}"
    guard += "{{ raise_exception('not both') }}{% endfor %}"
    past = called("1", content="I look", reasoning_content="Hm")
    assert "Hm\n\nI look<|end|>" in prompt(guard + FAMILIES["harmony"].template, ASK, past)


def test_kimi_gets_ids_that_count_the_calls_and_still_pair():
    history = [ASK, called("x", "y"), result("y", "Y"), result("x", "X"), called("x"), result("?")]
    text = prompt(FAMILIES["kimi"].template, *history)
    assert [text.count(f"begin|>functions.f:{number}<") for number in range(3)] == [1, 1, 1]
    assert all(f"tool: functions.f:{end}" in text for end in ("1Y", "0X", "2Done"))


def test_a_call_that_was_cut_short_does_not_end_the_conversation():
    past = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a'}}]}
    assert "<function=f>\n</function>" in prompt(FAMILIES["qwen xml"].template, ASK, past)


def test_no_system_message_is_dropped():
    source = EACH.replace("BODY", "{{ m.role }} {{ m.content }}")
    one, two, late = ({"role": "system", "content": text} for text in ("A", "B", "C"))
    assert prompt(source, one, two, ASK, late) == "system A;system B;user Hi;system C;"
    source = source.replace("messages", "messages if m.role != 'system' or m == messages[0]")
    assert prompt(source, one, two, ASK, late) == "system A\n\nB;user Hi;user C;"


def test_a_tool_gets_the_keys_that_the_template_cannot_do_without():
    source = "{% for t in tools or [] %}{{ '// ' + t.function.description }}{% endfor %}Go"
    assert prompt(source + "{# <tool_call> #}", ASK, tools=TOOLS) == "// Go"


def test_a_call_in_harmony_ends_the_turn_though_no_file_says_so(tmp_path):
    tokenizer_for(FAMILIES["harmony"].template).save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.decode(tokenizer.eos_ids) == "</s><|call|><|return|>"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_clients_text_never_becomes_a_formats_token(family):
    model = model_of(family)
    special = model.backend.get_added_tokens_decoder()

    def tokens(text):
        call = {"id": text, "function": {"name": "f", "arguments": {text: text, "a": [text]}}}
        past = {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]}
        tools = [{"function": {"name": "f", "description": text}}]
        ids, _ = model.prompt([ASK | {"content": text}, past, result(text, text)], tools=tools)
        return [token for token in ids if token in special]

    assert tokens("".join(token.content for token in special.values())) == tokens("plain")
