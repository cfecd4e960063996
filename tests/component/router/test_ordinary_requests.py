"""What SDKs and agent frameworks really send is served, or refused by name."""

import openai
import pytest
import pytest_asyncio

from support.checkpoints import BOS, assert_logprobs
from support.clusters import GREEDY, cluster_of, random_prompt, samples

pytestmark = pytest.mark.asyncio(loop_scope="module")
ASK = [{"role": "user", "content": "Hi"}]
ORIGIN = "http://localhost:3000"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def front(tiny):
    settings = {"served_model_name": "org/tiny", "allowed_origins": (ORIGIN,)}
    async with cluster_of(tiny, **settings) as cluster:
        yield cluster.front


async def post(front, **body):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return await front.http.post(path, json={"max_tokens": 8, "temperature": 0} | body)


async def first_choice(front, **body):
    response = await post(front, **body)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 20.0, "max_tokens": 8.0, "n": 1.0, "seed": 3.0, "stop_token_ids": [258.0]},
        {"skip_special_tokens": True, "spaces_between_special_tokens": True},
        {"cache_control": {"type": "ephemeral"}, "priority": 3, "verbosity": "low"},
        {"prediction": {"type": "content", "content": "x"}},
        {"functions": [], "function_call": "none", "bad_words": [], "best_of": 1},
        {"stream_options": {"include_obfuscation": True, "own": 1}},
        {"provider": {"order": []}, "top_a": 0, "typical_p": 1, "repetition_penalty_range": 0},
        {"reasoning_format": "parsed", "mode": "instruct", "reasoning_effort": "low"},
        {"response_format": {"type": "text", "own": 1}},
    ],
    ids=lambda fields: next(iter(fields)),
)
async def test_a_field_that_changes_nothing_changes_nothing(front, fields):
    plain = await first_choice(front, messages=ASK)
    assert await first_choice(front, messages=ASK, **fields) == plain


async def test_an_unknown_field_is_counted_each_time_and_logged_once(front, caplog):
    for _ in range(3):
        await first_choice(front, prompt="Go", keep_alive="5m", user="known")
    counts = await samples(front, "ignored_fields_total", "field")
    assert counts["keep_alive",] == 3 and ("user",) not in counts
    assert caplog.text.count("keep_alive") == 1


async def test_clients_cannot_make_series_without_end(front):
    for batch in range(3):
        await first_choice(front, prompt="Go", **{f"own_{batch}_{i}": 1 for i in range(60)})
    assert len(await samples(front, "ignored_fields_total", "field")) == 65


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temprature": 0}, "did you mean temperature?"),
        ({"maxTokens": 3}, "did you mean max_tokens?"),
        ({"stpo": "."}, "did you mean stop?"),
        ({"tool_choise": "none"}, "did you mean tool_choice?"),
        ({"functions": [{"name": "f"}]}, "not supported; use tools"),
        ({"function_call": {"name": "f"}}, "not supported; use tools"),
        ({"bad_words_ids": [[1]]}, "not supported; use bad_words"),
        ({"thinking_token_budget": 0}, "not supported"),
        ({"chat_template": "{{ 1 }}"}, "not supported"),
        ({"best_of": 3}, "not supported"),
        ({"top_k": 2.5}, "integer"),
        ({"guided_choice": []}, "at least 1"),
        ({"response_format": {"type": "json_object", "schema": {"type": "object"}}}, "json_schema"),
        ({"structured_outputs": {"regex": "a", "whitespace_pattern": " "}}, "not supported"),
        ({"truncate_prompt_tokens": 0}, "at least 1"),
    ],
    ids=lambda value: str(value)[:24],
)
async def test_what_would_change_the_answer_is_refused_by_name(front, fields, message):
    response, (name,) = await post(front, messages=ASK, **fields), fields
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["code"]) == (400, name, None)
    assert error["message"].startswith(name) and message in error["message"]


async def test_tools_beside_a_raw_prompt_are_refused(front):
    response = await post(front, prompt="Go", tools=[{"type": "function"}])
    assert response.json()["error"]["param"] == "tools"


@pytest.mark.parametrize(
    "field",
    [
        {"guided_json": {"const": 17}},
        {"guided_json": '{"const": 17}'},
        {"guided_regex": "17"},
        {"guided_choice": ["17"]},
        {"guided_grammar": 'root ::= "17"'},
    ],
)
async def test_the_older_names_of_structured_outputs_are_honoured(front, field):
    assert (await first_choice(front, prompt="Go", **field))["text"] == "17"


@pytest.mark.parametrize(
    ("escaped", "text"),
    [
        (r"a\ud83d", "a\ufffd"),
        (r"\uDC00a\ud83d\ud83d\ude00", "\ufffda\ufffd\U0001f600"),
        (r"\\ud83d\\\ud83d", "\\ud83d\\\ufffd"),
    ],
)
async def test_half_a_character_is_replaced(front, escaped, text):
    response = await front.http.post("/tokenize", content=f'{{"prompt": "{escaped}"}}')
    assert response.json()["tokens"] == await front.client.tokenize(text)


async def test_truncation_keeps_the_end_of_the_prompt(front):
    prompt, client = random_prompt(700, "long"), front.client
    for keep, kept in ((10, 10), (-1, 504)):
        reply = await client.generate(prompt, truncate_prompt_tokens=keep, max_tokens=8, **GREEDY)
        assert reply.usage.prompt_tokens == kept
        short = await client.generate(prompt[-kept:], max_tokens=8, **GREEDY)
        assert reply.token_ids == short.token_ids
    ask = {"truncate_prompt_tokens": 3, "echo": True, "max_tokens": 0}
    assert (await first_choice(front, prompt="x" * 9000 + "def", **ask))["text"] == "def"


async def test_special_tokens_can_be_left_off_the_prompt_and_kept_in_the_text(front):
    ask = {"logit_bias": {BOS: 100}, "max_tokens": 2, "logprobs": 0}
    assert (await first_choice(front, prompt="Go", **ask))["text"] == ""
    kept = await first_choice(front, prompt="Go", skip_special_tokens=False, **ask)
    assert (kept["text"], kept["logprobs"]["text_offset"]) == ("<s><s>", [0, 3])
    bare = await front.client.generate("Go", add_special_tokens=False, max_tokens=1)
    assert bare.usage.prompt_tokens == 2


async def test_the_stop_can_be_kept_in_the_text(front):
    (dot,) = await front.client.tokenize(".", add_special_tokens=False)
    for stop in ({"stop": ["b.", "never"]}, {"stop_token_ids": [dot]}):
        ask = {"structured_outputs": {"choice": ["ab.cd"]}, "include_stop_str_in_output": True}
        reply = await front.client.generate("Go", **ask, **stop)
        assert (reply.text, reply.finish_reason) == ("ab.", "stop")


async def test_a_prompt_is_scored_without_an_echo_cold_and_warm(front, tiny):
    prompt = random_prompt(150, "scored")
    for _ in range(2):
        reply = await front.client.generate(prompt, prompt_logprobs=2, max_tokens=3, **GREEDY)
        (choice,) = reply.choices
        assert_logprobs(tiny, prompt[:1], choice.prompt_logprobs[1:], 2)
        assert len(choice.prompt_logprobs) == 150 and not choice.logprobs
    written = await first_choice(front, prompt=prompt, prompt_logprobs=2, max_tokens=3, logprobs=1)
    assert written["text"] == choice.text and len(written["logprobs"]["tokens"]) == 3
    assert written["prompt_logprobs"][0] is None
    for entry, by_id in zip(
        choice.prompt_logprobs[1:], written["prompt_logprobs"][1:], strict=True
    ):
        assert next(iter(by_id)) == str(entry.token_id)
        assert by_id[str(entry.token_id)]["logprob"] == pytest.approx(entry.logprob, abs=1e-4)
        assert [by_id[str(each.token_id)]["rank"] for each in entry.top] == [1, 2]
    chat = (await post(front, messages=ASK, prompt_logprobs=0, n=2)).json()
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    "body",
    [{"prompt": "x" * 600}, {"prompt": "x" * 500, "max_tokens": 50}, {"prompt": "x" * 9000}],
    ids=["tokens", "with the answer", "characters"],
)
async def test_a_context_overflow_has_the_code_and_the_words_that_frameworks_match(front, body):
    error = (await post(front, **body)).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is 512 tokens")


async def test_a_model_is_found_by_its_name(front):
    async with openai.AsyncOpenAI(base_url=f"{front.http.base_url}/v1", api_key="unused") as api:
        assert await api.models.retrieve("org/tiny") == (await api.models.list()).data[0]
        with pytest.raises(openai.NotFoundError) as refusal:
            await api.models.retrieve("tiny")
    assert refusal.value.code == "model_not_found"


@pytest.mark.parametrize("method", ["POST", "DELETE"])
async def test_only_an_allowed_origin_may_call_from_a_browser(front, method):
    asks = {"access-control-request-method": method, "access-control-request-headers": "x-own"}
    for origin, allowed in ((ORIGIN, ORIGIN), ("http://other.test", None)):
        headers = {"origin": origin}
        preflight = await front.http.options("/v1/chat/completions", headers=headers | asks)
        error = await front.http.post("/v1/completions", json={}, headers=headers)
        assert preflight.status_code == (200 if allowed else 400)
        for response in (preflight, error):
            assert response.headers.get("access-control-allow-origin") == allowed
