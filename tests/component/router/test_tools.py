"""Tool calls and reasoning, on checkpoints whose templates mark them in each known way."""

import json

import openai
import pytest
import pytest_asyncio
from tokenizers import AddedToken

from splitserve.client import InvalidRequestError
from support.checkpoints import CHAT_TEMPLATE, byte_tokenizer, write_checkpoint
from support.clusters import cluster_of
from support.formats import FAMILIES, tokenizer_for

pytestmark = pytest.mark.asyncio(loop_scope="module")

LISTING = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
TURNS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for c in m.tool_calls or [] %}"
    "CALL{% endfor %}{{ eos_token }}{% endfor %}assistant: "
)
HERMES = LISTING + TURNS.replace("CALL", "<tool_call>{{ c.function | tojson }}</tool_call>")
HERMES += "{% if not enable_thinking %}<think></think>{% endif %}"
HERMES += "{% if enable_thinking == 'now' %}<think>{% endif %}"
NINE = "{% if ID | length != 9 or not ID.isalnum() %}{{ raise_exception('bad id') }}{% endif %}"
MISTRAL = LISTING + TURNS.replace("CALL", NINE.replace("ID", "c.id") + "[TOOL_CALLS]CALL")
MISTRAL_LIST = MISTRAL.replace("]CALL", "][{{ c.function | tojson }}]")
MISTRAL_NAMED = MISTRAL.replace(
    "]CALL", "]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}"
)
XML = FAMILIES["glm 4.7"].template.replace("<think>", "").replace("</think>", "")
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
FORMATS = {
    "hermes, with marker tokens": (HERMES, MARKERS),
    "hermes, spelt out": (HERMES, []),
    "llama 3": (FAMILIES["llama json"].template, []),
    "pythonic": (FAMILIES["pythonic"].template, []),
    "xml": (XML, [AddedToken(text, special=True) for text in ("<tool_call>", "</tool_call>")]),
    "mistral, a list": (MISTRAL_LIST, [AddedToken("[TOOL_CALLS]", special=True)]),
    "mistral, by name": (
        MISTRAL_NAMED,
        [AddedToken(text, special=True) for text in ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")],
    ),
    "a template without tools": (CHAT_TEMPLATE, []),
}
DIGITS = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 2, "maxItems": 2}
SUM = {"type": "object", "properties": {"of": DIGITS}, "required": ["of"]}
TOOLS = [
    {"type": "function", "function": function}
    for function in (
        {"name": "add", "parameters": SUM},
        {"name": "now"},
    )
]
ASK = [{"role": "user", "content": "What is the sum?"}]


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=FORMATS)
async def cluster(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    write_checkpoint(folder, vocab_size=300, max_position_embeddings=2048)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template, markers = FORMATS[request.param]
    tokenizer.add_tokens(markers)
    tokenizer.save_pretrained(folder)
    async with cluster_of(folder, kv_blocks=256, spec_method="ngram") as cluster:
        cluster.thinks = tokenizer.chat_template == HERMES
        yield cluster


async def test_a_round_trip_with_the_openai_package(cluster):
    base_url = f"{cluster.front.http.base_url}/v1"
    async with openai.AsyncOpenAI(base_url=base_url, api_key="unused") as api:
        ask = {"model": "tiny", "tools": TOOLS, "seed": 1, "max_tokens": 200}
        named = {"tool_choice": {"type": "function", "function": {"name": "add"}}, "messages": ASK}
        (choice,) = (await api.chat.completions.create(**named, **ask)).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert call.function.name == "add" and len(json.loads(call.function.arguments)["of"]) == 2
        async with api.chat.completions.stream(**named, **ask) as stream:
            (streamed,) = (await stream.get_final_completion()).choices[0].message.tool_calls
        assert streamed.function.arguments == call.function.arguments

        result = {"role": "tool", "tool_call_id": call.id, "content": "five"}
        messages = [*ASK, choice.message, result]
        answer = await api.chat.completions.create(messages=messages, **ask)
    history = [*ASK, choice.message.model_dump(exclude_none=True), result]
    client = cluster.front.client
    prompt = await client.tokenize(history, tools=TOOLS)
    assert answer.usage.prompt_tokens == len(prompt) and answer.choices[0].message.content
    text = await client.detokenize(prompt)
    listed = json.dumps(json.loads(call.function.arguments)["of"])
    assert "now" in text and text.index(listed) < text.index("five")


@pytest.mark.parametrize("parallel", [True, False])
async def test_a_required_call_is_one_of_the_tools(cluster, parallel):
    ask = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": parallel}
    reply = await cluster.front.client.generate(ASK, n=16, seed=0, temperature=3, **ask)
    for choice in reply.choices:
        assert (choice.finish_reason, choice.text) == ("tool_calls", "")
        assert parallel or len(choice.tool_calls) == 1
    calls = [call for choice in reply.choices for call in choice.tool_calls]
    shapes = {(call.name, *json.loads(call.arguments)) for call in calls}
    assert shapes == {("add", "of"), ("now",)}


async def test_a_forced_call_may_be_named_in_any_script_and_cut_anywhere(cluster):
    schema = {"properties": {"城市": {"const": "京都"}}, "required": ["城市"]}
    schema["x-guidance"] = {"whitespace_pattern": " {40}"}
    tools = [{"type": "function", "function": {"name": "查询", "parameters": schema}}]
    ask = {"tools": tools, "tool_choice": "查询", "seed": 0}
    (whole,) = (await cluster.front.client.generate(ASK, **ask)).choices
    assert [(c.name, c.arguments) for c in whole.tool_calls] == [("查询", '{"城市": "京都"}')]
    for max_tokens in (1, 2, 5, 16, len(whole.token_ids) - 3):
        reply = await cluster.front.client.generate(ASK, max_tokens=max_tokens, **ask)
        assert (reply.text, reply.finish_reason) == ("", "length")


async def test_auto_with_a_form_gives_either_a_call_or_that_form(cluster):
    ask = {"tools": TOOLS, "structured_outputs": {"choice": ["yes"]}, "n": 24, "temperature": 3}
    reply = await cluster.front.client.generate(ASK, seed=0, **ask)
    assert {(c.text, c.finish_reason) for c in reply.choices} == {
        ("yes", "stop"),
        ("", "tool_calls"),
    }


async def test_auto_leaves_the_model_free_and_none_hides_the_tools(cluster):
    client, ask = cluster.front.client, {"max_tokens": 30, "seed": 3}
    plain = await client.generate(ASK, **ask)
    assert (await client.generate(ASK, tools=TOOLS, tool_choice="none", **ask)).text == plain.text
    for options in ({}, {"parallel_tool_calls": False}):
        reply = await client.generate(ASK, tools=TOOLS, **options, **ask)
        assert reply.text and reply.usage.prompt_tokens > plain.usage.prompt_tokens


async def test_reasoning_is_separated_and_a_grammar_waits_for_its_end(cluster):
    client = cluster.front.client
    end = await client.tokenize("</think>", add_special_tokens=False)
    ask = {"chat_template_kwargs": {"enable_thinking": "now"}, "seed": 0, "max_tokens": 1500}
    ask |= {"structured_outputs": {"choice": ["yes"]}, "logit_bias": dict.fromkeys(end, 4)}
    (choice,) = (await client.generate(ASK, **ask)).choices
    assert bool(choice.reasoning_content) == cluster.thinks
    # With no token for it, a random model never spells the end of its thought.
    assert choice.text == ("" if cluster.thinks and len(end) > 1 else "yes")
    response = await cluster.front.http.post("/v1/chat/completions", json={"messages": ASK, **ask})
    message = response.json()["choices"][0]["message"]
    assert message.get("reasoning_content", "") == choice.reasoning_content


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "tool_choice: .*no tools"),
        ({"tools": TOOLS, "tool_choice": "absent"}, "tool_choice: no tool is named 'absent'"),
        ({"tools": TOOLS * 2}, "tools: two are named 'add'"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template is not a variable"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_what_cannot_be_honoured_is_refused(cluster, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        await cluster.front.client.generate(ASK, **options)


async def test_the_settings_reach_the_router_and_harmonys_call_ends_the_answer(tmp_path):
    write_checkpoint(tmp_path, vocab_size=300, max_position_embeddings=2048)
    tokenizer = tokenizer_for(template := FAMILIES["harmony"].template)
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    channel, end = tokenizer.convert_tokens_to_ids(["<|channel|>", "<|call|>"])
    async with cluster_of(tmp_path, kv_blocks=256, chat_template=template) as cluster:
        ask = {"tools": TOOLS, "tool_choice": "add", "logit_bias": {channel: -50, end: 50}}
        (choice,) = (await cluster.front.client.generate(ASK, seed=0, **ask)).choices
    (call,) = choice.tool_calls
    assert (choice.finish_reason, choice.text, choice.token_ids[-1]) == ("tool_calls", "", end)
    assert call.name == "add" and len(json.loads(call.arguments)["of"]) == 2
