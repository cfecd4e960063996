"""A model with random weights writes nothing valid by itself: what is valid here was forced."""

import asyncio
import json
import re

import jsonschema
import openai
import pydantic
import pytest
import pytest_asyncio

from splitserve.client import InvalidRequestError
from support.checkpoints import assert_greedy
from support.clusters import GREEDY, cluster_of
from support.schemas import random_schema

pytestmark = pytest.mark.asyncio(loop_scope="module")
ASK = [{"role": "user", "content": "Please answer in the form that was agreed"}]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(tiny):
    async with cluster_of(tiny, kv_blocks=256, spec_method="ngram") as cluster:
        yield cluster


async def test_200_schemas_give_valid_documents_or_run_out_of_tokens(cluster):
    schemas = [random_schema(seed) for seed in range(200)]
    replies = await asyncio.gather(
        *(
            cluster.front.client.generate(
                f"Number {seed} of many requests",
                structured_outputs={"json": schema},
                max_tokens=200,
                seed=seed,
            )
            for seed, schema in enumerate(schemas)
        )
    )
    for schema, reply in zip(schemas, replies, strict=True):
        if reply.finish_reason == "length":
            assert len(reply.token_ids) == 200
        else:
            jsonschema.validate(json.loads(reply.text), schema)
    assert sum(reply.finish_reason == "stop" for reply in replies) > 150
    assert {reply.route.shape for reply in replies} == {"structured_or_parallel"}
    await cluster.clean()


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]+\.\w"}, r"[0-9]{3}/[a-c]+\.[A-Za-z0-9_]"),
        ({"regex": r"^(yes|no)$"}, "yes|no"),
        ({"regex": "é🙂?\n"}, "é🙂?\n"),
        ({"regex": ""}, ""),
        ({"json": {"const": "a </s> b"}}, '"a </s> b"'),
        ({"grammar": 'start: "<s>" "</s>"'}, "<s></s>"),
        ({"choice": ["a", "ab", 'c"\\\n', "🙂", ""]}, 'a|ab|c"\\\\\n|🙂|'),
        ({"choice": ["\x7f", "\0\x1f\x80"]}, "\x7f|\0\x1f\x80"),
        ({"regex": "\x7f\\\\"}, "\x7f\\\\"),
        ({"grammar": 'start: "(" start ")" | /[0-9]/'}, r"\(*[0-9]\)*"),
        ({"grammar": 'root ::= word ("," word){2}\nword ::= [x-z]'}, "[x-z],[x-z],[x-z]"),
    ],
    ids=str,
)
async def test_regexes_choices_and_grammars_on_both_fronts(cluster, form, pattern):
    ask = {"structured_outputs": form, "n": 8, "seed": 0, "max_tokens": 300}
    reply = await cluster.front.client.generate(ASK, **ask)
    for choice in reply.choices:
        assert choice.finish_reason == "stop" and re.fullmatch(pattern, choice.text)
    response = await cluster.front.http.post("/v1/chat/completions", json={"messages": ASK, **ask})
    texts = [choice["message"]["content"] for choice in response.json()["choices"]]
    assert texts == [choice.text for choice in reply.choices]


class Pet(pydantic.BaseModel):
    class Home(pydantic.BaseModel):
        rooms: int = pydantic.Field(ge=1, le=9)

    name: str = pydantic.Field(max_length=6)
    tame: bool | None
    homes: list[Home] = pydantic.Field(max_length=2)


async def test_the_parse_helpers_of_the_openai_package(cluster):
    base_url = f"{cluster.front.http.base_url}/v1"
    async with openai.AsyncOpenAI(base_url=base_url, api_key="unused") as api:
        ask = {"model": "tiny", "messages": ASK, "seed": 2}
        pet = (
            (await api.chat.completions.parse(response_format=Pet, **ask)).choices[0].message.parsed
        )
        assert isinstance(pet, Pet)
        async with api.chat.completions.stream(response_format=Pet, **ask) as stream:
            assert (await stream.get_final_completion()).choices[0].message.parsed == pet
        closing = {str(token): 4 for token in await cluster.front.client.tokenize('"}')}
        reply = await api.chat.completions.create(
            response_format={"type": "json_object"}, logit_bias=closing, **ask
        )
        assert isinstance(json.loads(reply.choices[0].message.content), dict)


def optional_properties(count):
    properties = {f"p{number}": {"type": "boolean"} for number in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


async def test_a_schema_with_520_optional_properties_is_served(cluster):
    schema = optional_properties(520)
    ask = {"structured_outputs": {"json": schema}, "seed": 0, "max_tokens": 400}
    reply = await cluster.front.client.generate("Go", **ask)
    jsonschema.validate(json.loads(reply.text), schema)


@pytest.mark.parametrize("strict", [False, True])
async def test_only_a_strict_tool_is_refused_for_a_look_ahead(cluster, strict):
    properties = {"name": {"type": "string", "pattern": "^(?!tmp)"}, "mode": {"enum": [7]}}
    parameters = {"type": "object", "properties": properties, "required": ["mode"]}
    function = {"name": "f", "parameters": parameters, "strict": strict}
    closing = {str(token): 8 for token in await cluster.front.client.tokenize('"}')}
    body = {"messages": ASK, "tools": [{"type": "function", "function": function}]}
    body |= {"tool_choice": "required", "parallel_tool_calls": False, "logit_bias": closing}
    body["truncate_prompt_tokens"] = 256  # a tool prompt in bytes is longer than the context
    response = await cluster.front.http.post("/v1/chat/completions", json=body | {"seed": 0})
    if strict:
        assert response.status_code == 400 and "look-around" in response.text
    else:
        (call,) = response.json()["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"])["mode"] == 7


def nested(depth):
    return '{"type": "array", "items": ' * depth + "{}" + "}" * depth


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"json": "{"}, "not valid JSON"),
        ({"json": {"type": "strnig"}}, "strnig"),
        ({"json": {"type": "string", "minLength": 5, "maxLength": 2}}, "minLength"),
        ({"json": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "https://example.invalid/a.json"}}, "no other is fetched"),
        ({"json": optional_properties(2049)}, "2,049 optional properties; the limit is 2,048"),
        ({"json": nested(900)}, "the limit is 64 levels"),
        ({"json": {"const": "x" * 300_000}}, "the limit is 262,144"),
        ({"regex": "(a"}, "unclosed"),
        ({"regex": "a\\"}, "ends in a backslash"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"grammar": "no rules here"}, "neither Lark"),
        ({"grammar": "start: absent"}, "absent"),
        ({"choice": []}, "exactly one|at least 1"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_broken_grammar_is_refused_by_name_beside_a_healthy_stream(
    cluster, tiny, form, message
):
    client = cluster.front.client
    healthy = asyncio.create_task(client.generate([1, 2], max_tokens=100, **GREEDY))
    with pytest.raises(InvalidRequestError, match=f"structured_outputs.*({message})"):
        await client.generate("Go", structured_outputs=form)
    body = {"prompt": "Go", "structured_outputs": form, "stream": True}
    assert (await cluster.front.http.post("/v1/completions", json=body)).status_code == 400
    assert_greedy(tiny, [1, 2], (await healthy).token_ids)


async def test_an_empty_schema_allows_any_json(cluster):
    ask = {"structured_outputs": {"json": {}}, "n": 16, "seed": 0, "max_tokens": 100}
    choices = (await cluster.front.client.generate("Go", **ask)).choices
    assert len({type(json.loads(c.text)) for c in choices if c.finish_reason == "stop"}) > 1


async def test_a_grammar_that_compiles_too_slowly_is_refused_only_that_once(cluster, monkeypatch):
    client = cluster.front.client
    with monkeypatch.context() as patch, pytest.raises(InvalidRequestError, match="to compile"):
        patch.setattr("splitserve.router.admission.grammar_trial.TIME_LIMIT_S", 0)
        await client.generate("Go", structured_outputs={"choice": ["late"]})
    assert (await client.generate("Go", structured_outputs={"choice": ["late"]})).text == "late"


async def test_a_grammar_with_no_way_on_fails_only_its_own_request(cluster, tiny):
    client = cluster.front.client
    healthy = asyncio.create_task(client.generate([1, 2], max_tokens=200, **GREEDY))
    endless = {"grammar": 'start: "ab" rest\nrest: rest "c"'}
    with pytest.raises(InvalidRequestError, match="grammar"):
        await client.generate("Go", structured_outputs=endless)
    assert_greedy(tiny, [1, 2], (await healthy).token_ids)
    await cluster.clean()
