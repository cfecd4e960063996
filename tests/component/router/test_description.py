"""`/version` and `/openapi.json` say what the router really serves."""

import re
from importlib.metadata import version

import pytest
import pytest_asyncio
from jsonschema import Draft202012Validator
from starlette.applications import Starlette

from splitserve.router.api.http import front
from support.clusters import cluster_of

pytestmark = pytest.mark.asyncio(loop_scope="module")
KEY, TOKEN = {"authorization": "Bearer key"}, {"authorization": "Bearer root"}
ASK = [{"role": "user", "content": "Hi"}]
PARTS = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
HISTORY = [
    {"role": "developer", "content": "Be brief"},
    *PARTS,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "2"},
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def served(tiny):
    """A client of the router, its document, and the routes that it gave to Starlette."""
    routes = []

    def noting_routes(**options):
        routes.extend(options["routes"])
        return Starlette(**options)

    settings = {"api_key": "key", "admin_token": "root", "kv_blocks": 128}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(front, "Starlette", noting_routes)
        async with cluster_of(tiny, ["colocated-0"], **settings) as cluster:
            http = cluster.front.http
            yield http, (await http.get("/openapi.json")).json(), routes


def operations(document):
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield method.upper(), path, operation


def validator(document, described):
    schema = described["content"]["application/json"]["schema"]
    return Draft202012Validator(schema | {"components": document["components"]})


async def test_the_version_is_the_release(served):
    http, document, _ = served
    assert (await http.get("/version")).json() == {"version": version("splitserve")}
    assert document["info"]["version"] == version("splitserve")


async def test_it_has_every_route_and_no_other(served):
    _, document, routes = served
    real = {(method, route.path_format) for route in routes for method in route.methods - {"HEAD"}}
    assert {(method, path) for method, path, _ in operations(document)} == real


async def test_it_is_well_formed(served):
    _, document, _ = served
    schemas = document["components"]["schemas"]
    for name, schema in schemas.items():
        assert re.fullmatch(r"[\w.-]+", name)
        Draft202012Validator.check_schema(schema)
    assert set(re.findall(r"'#/components/schemas/([^']+)'", str(document))) == schemas.keys()
    names = [operation["operationId"] for *_, operation in operations(document)]
    assert len(names) == len(set(names))
    for _, path, operation in operations(document):
        in_path = [each["name"] for each in operation["parameters"] if each["in"] == "path"]
        assert in_path == re.findall(r"\{(\w+)\}", path)
        for requirement in operation["security"]:
            assert requirement.keys() <= document["components"]["securitySchemes"].keys()


async def test_each_route_is_guarded_and_reads_a_body_as_it_says(served):
    http, document, _ = served
    for method, path, operation in operations(document):
        url, schemes = re.sub(r"\{\w+\}", "x", path), [*map(min, operation["security"])]
        bare = await http.request(method, url)
        is_local_look = (method, schemes) == ("GET", ["admin"])
        assert bare.status_code == (401 if schemes and not is_local_look else 200), path
        if bare.is_error:
            validator(document, operation["responses"]["default"]).validate(bare.json())
        else:
            kind = bare.headers["content-type"].partition(";")[0]
            assert kind in operation["responses"]["200"]["content"]
        headers = TOKEN if schemes == ["admin"] else KEY
        broken = await http.request(method, url, content=b"[", headers=headers)
        assert (broken.status_code == 400) == ("requestBody" in operation), path


@pytest.mark.parametrize(
    ("path", "body", "is_valid"),
    [
        ("/v1/chat/completions", {"messages": HISTORY, "stop": ".", "bad_words": ["a"]}, True),
        ("/v1/chat/completions", {"messages": ASK, "user": "u", "logit_bias": {"1": 2}}, True),
        ("/v1/chat/completions", {"messages": ASK, "temperature": -1}, False),
        ("/v1/chat/completions", {"messages": [{"role": "robot"}]}, False),
        ("/v1/chat/completions", {}, False),
        ("/v1/completions", {"prompt": [[1], "a"], "logprobs": 2, "priority": 1}, True),
        ("/v1/completions", {"prompt": "a", "logprobs": 21}, False),
        ("/v1/completions", {"prompt": "a", "n": 129}, False),
        ("/v1/completions", {}, False),
        ("/v1/responses", {"input": "Hi", "reasoning": {"effort": "low"}}, True),
        ("/v1/responses", {"input": ASK, "truncation": "middle"}, False),
        ("/v1/responses/input_tokens", {"input": ASK}, True),
        ("/v1/messages", {"messages": PARTS, "system": "Be brief"}, True),
        ("/v1/messages", {"messages": ASK, "max_tokens": None}, False),
        ("/v1/messages/count_tokens", {"messages": ASK, "max_tokens": None}, True),
        ("/tokenize", {"prompt": "a", "max_tokens": None}, True),
        ("/tokenize", {"messages": ASK, "max_tokens": None}, True),
        ("/detokenize", {"tokens": ["a"], "max_tokens": None}, False),
    ],
)
async def test_its_schemas_and_the_router_agree_on_a_body(served, path, body, is_valid):
    http, document, _ = served
    body = {name: value for name, value in ({"max_tokens": 1} | body).items() if value is not None}
    described = document["paths"][path]["post"]["requestBody"]
    assert validator(document, described).is_valid(body) == is_valid
    reply = await http.post(path, json=body, headers=KEY)
    assert reply.status_code == (200 if is_valid else 400), reply.text
