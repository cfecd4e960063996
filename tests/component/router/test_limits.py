"""Each stated limit holds on both fronts, and is checked before the work that it bounds."""

import json

import grpc
import pytest
import pytest_asyncio

from splitserve.client import InvalidRequestError
from splitserve.router.admission.grammar_trial import GrammarTrial
from splitserve.text.chat_template import ChatTemplate
from splitserve.text.tokenizer import Tokenizer
from support.clusters import cluster_of

pytestmark = pytest.mark.asyncio(loop_scope="module")
ASK = [{"role": "user", "content": "Hi"}]
LONG = "x" * 3000  # over 512 of the longest token, "<pad>"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def front(tiny):
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        yield cluster.front


@pytest.fixture
def work(monkeypatch):
    """The costly steps that ran."""
    ran = []

    def watch(owner, name):
        step = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: ran.append(name) or step(*args))

    watch(ChatTemplate, "render")
    watch(Tokenizer, "encode")
    watch(GrammarTrial, "approve")
    return ran


def nested(levels):
    return {"default": nested(levels - 1)} if levels > 1 else {}


def tools(**function):
    return {"tools": [{"type": "function", "function": {"name": "f", **function}}]}


def called(arguments, times=1):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [{"role": "assistant", "content": "", "tool_calls": [call] * times}]


async def post(front, prompt, options):
    chat = isinstance(prompt[0], dict)
    path, field = ("/v1/chat/completions", "messages") if chat else ("/v1/completions", "prompt")
    return await front.http.post(path, json={field: prompt, "max_tokens": 1, **options})


async def refusals(front, prompt, options):
    with pytest.raises(InvalidRequestError) as refusal:
        await front.client.generate(prompt, max_tokens=1, **options)
    response = await post(front, prompt, options)
    assert response.status_code == 400
    return str(refusal.value), response.json()["error"]["message"]


DEEP = {
    "structured_outputs.json": lambda value: (ASK, {"structured_outputs": {"json": value}}),
    "tools[0].function.parameters": lambda v: (ASK, tools(parameters=v) | {"tool_choice": "none"}),
    "chat_template_kwargs": lambda value: (ASK, {"chat_template_kwargs": value}),
    "messages[0].tool_calls[0].function.arguments": lambda value: (called(json.dumps(value)), {}),
}
TOO_DEEP = "it is nested too deeply; the limit is 64 levels"


@pytest.mark.parametrize("field", DEEP)
async def test_json_may_have_64_levels_and_no_more(front, work, field):
    for message in await refusals(front, *DEEP[field](nested(65))):
        assert message.startswith(f"{field}: {TOO_DEEP}")
    assert not work
    prompt, options = DEEP[field]({"default": json.loads("[" * 63 + "]" * 63)})
    assert (await front.client.generate(prompt, max_tokens=1, **options)).token_ids
    assert (await post(front, prompt, options)).status_code == 200


async def test_so_may_the_json_that_only_http_takes(front):
    for levels, status in ((64, 200), (65, 400)):
        form = {"type": "json_schema", "json_schema": {"schema": nested(levels)}}
        for field, prompt, options in (
            ("response_format.json_schema.schema", ASK, {"response_format": form}),
            ("messages[0].own", [ASK[0] | {"own": nested(levels)}], {}),
        ):
            response = await post(front, prompt, options)
            assert response.status_code == status
            assert status == 200 or f"{field}: {TOO_DEEP}" in response.text


OVER = {
    "content": ([{"role": "user", "content": LONG}], {}, "messages has 3,000 characters"),
    "arguments": (called(json.dumps({"a": LONG})), {}, "messages has 3,009 characters"),
    "description": (ASK, tools(description=LONG), "max_model_len is 512"),
    "parameters": (ASK, tools(parameters={"title": LONG}), "max_model_len is 512"),
    "calls": (called("", 1000) * 17, {}, "17,000 tool calls; the limit is 16,384"),
    "prompts": (["x"] * 1025, {}, "the limit is 1,024"),
    "token ids": ([1] * (2**20 + 1), {}, "1,048,577 entries; the limit is 1,048,576"),
    "choices": ("x", {"structured_outputs": {"choice": [""] * 65_537}}, "536"),
    "parts": (ASK, {"chat_template_kwargs": {"a": [[]] * 400_000}}, "limit of 400,000"),
    "n": ("x", {"n": 129}, "128"),
    "stop": ("x", {"stop": "x" * 1025}, "1024"),
}


@pytest.mark.parametrize("case", OVER)
async def test_too_much_is_refused_before_any_costly_step(front, work, case):
    prompt, options, limit = OVER[case]
    assert all(limit in message for message in await refusals(front, prompt, options))
    assert not work


async def test_prompts_are_counted_before_any_is_read(front):
    assert "1,025 prompts" in (await post(front, ["x", *[None] * 1024], {})).text


async def test_a_prompt_that_does_not_fit_spares_the_next_and_the_grammar(front, work):
    options = {"structured_outputs": {"regex": "a"}}
    for message in await refusals(front, ["x" * 600, "y"], options):
        assert "601 tokens" in message
    assert work == ["encode", "encode"]  # once for each front


async def test_a_call_without_a_key_is_refused_before_it_is_decoded(tiny):
    async with (
        cluster_of(tiny, ["colocated-0"], api_key="a-key-for-the-test") as cluster,
        grpc.aio.insecure_channel(cluster.front.address) as channel,
    ):
        call = channel.unary_stream("/splitserve.v1.Inference/Generate")(b"\xff")
        assert await call.code() == grpc.StatusCode.UNAUTHENTICATED
