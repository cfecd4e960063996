"""Calls the Responses API, and holds every reply and event to the `openai` package's own types."""

import contextlib
import json

import openai
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from support.checkpoints import byte_tokenizer, write_checkpoint
from support.waiting import until

# Like many real ones, it refuses a late system message, and writes a turn as the model did.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late system') }}{% endif %}"
    "{{ m.role }}: "
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content or '' }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}{{ eos_token }}{% endfor %}"
    "assistant: <think>{% if not enable_thinking %}</think>{% endif %}"
)
MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
DIGITS = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 2, "maxItems": 2}
SUM = {"type": "object", "properties": {"of": DIGITS}, "required": ["of"]}
ADD = {"type": "function", "name": "add", "parameters": SUM}
_EVENT = TypeAdapter(ResponseStreamEvent)
_LAST = {"response.completed", "response.incomplete", "response.failed"}


def write_agent_model(folder):
    write_checkpoint(folder, vocab_size=300, max_position_embeddings=2048)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.add_tokens(MARKERS)
    tokenizer.save_pretrained(folder)
    return folder


def saying(text):
    """Parameters with which a random model says just that."""
    return {"structured_outputs": {"choice": [text]}, "temperature": 0}


def sdk(front, key="unused"):
    return openai.AsyncOpenAI(base_url=f"{front.http.base_url}/v1", api_key=key, max_retries=0)


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


def checked(reply):
    assert reply.status_code == 200, reply.text
    Response.model_validate_json(reply.content, strict=True)
    return reply.json()


async def create(front, key=None, **body):
    """The response, which in a stream is that of the last event."""
    if body.get("stream"):
        return (await events_of(front, key, **body))[-1]["response"]
    return checked(await front.http.post("/v1/responses", json=body, headers=bearer(key)))


async def retrieve(front, response_id, key=None):
    return checked(await front.http.get(f"/v1/responses/{response_id}", headers=bearer(key)))


async def ended(front, response_id, key="x"):
    async def poll():
        reply = await front.http.get(f"/v1/responses/{response_id}", headers=bearer(key))
        return reply.is_success and reply.json()["status"] != "in_progress" and checked(reply)

    return await until(poll)


class Event(dict):
    id = None


def streaming(front, key=None, last_id=None, **body):
    return _events(front, "POST", "/v1/responses", key, last_id, json=body | {"stream": True})


def listening(front, response_id, key=None, last_id=None, **query):
    path = f"/v1/responses/{response_id}"
    return _events(front, "GET", path, key, last_id, params=query | {"stream": True})


@contextlib.asynccontextmanager
async def _events(front, method, path, key, last_id, **request):
    async def events():
        fields = {}
        async for line in reply.aiter_lines():
            if line:
                fields.update([line.split(": ", 1)])
                continue
            event = Event(json.loads(fields.pop("data")))
            event.id = fields.pop("id")
            assert event["type"] == fields.pop("event") and not fields
            yield event

    headers = bearer(key) | ({"last-event-id": last_id} if last_id else {})
    async with front.http.stream(method, path, headers=headers, **request) as reply:
        assert reply.status_code == 200, await reply.aread()
        async with contextlib.aclosing(events()) as opened:
            yield opened


async def events_of(front, key=None, **body):
    async with streaming(front, key, **body) as events:
        return check_events([event async for event in events])


def check_events(events, is_cut=False):
    """Each is valid, they come in the API's order, and the deltas add up to the response.

    A background response that is cut off keeps no output.
    """
    for number, event in enumerate(events):
        _EVENT.validate_json(json.dumps(event), strict=True)
        assert event["sequence_number"] == number
    created, in_progress, *middle, last = events
    assert (created["type"], in_progress["type"]) == ("response.created", "response.in_progress")
    assert last["type"] in _LAST and last["response"]["id"] == created["response"]["id"]
    indexes = [event["output_index"] for event in middle]
    assert indexes == sorted(indexes)
    assert set(range(len(last["response"]["output"]))) == (set() if is_cut else set(indexes))
    for index, item in enumerate(last["response"]["output"]):
        _check_item(item, [event for event in middle if event["output_index"] == index])
    return events


def _check_item(item, events):
    added, *inner, done = events
    assert added["type"] == "response.output_item.added" and added["item"]["id"] == item["id"]
    assert done["type"] == "response.output_item.done" and done["item"] == item
    assert {event["item_id"] for event in inner} == {item["id"]}
    if "content" in item:
        opening, *inner, closing = inner
        assert (opening["type"], opening["part"]["text"]) == ("response.content_part.added", "")
        assert (closing["type"], [closing["part"]]) == (
            "response.content_part.done",
            item["content"],
        )
    name, key = {
        "message": ("output_text", "text"),
        "reasoning": ("reasoning_text", "text"),
        "function_call": ("function_call_arguments", "arguments"),
        "custom_tool_call": ("custom_tool_call_input", "input"),
    }[item["type"]]
    *deltas, whole = inner
    assert {event["type"] for event in deltas} <= {f"response.{name}.delta"}
    assert whole["type"] == f"response.{name}.done"
    written = item.get("content", [item])[0][key]
    assert "".join(event["delta"] for event in deltas) == whole[key] == written
    if "logprobs" in whole:
        assert [entry for event in deltas for entry in event["logprobs"]] == whole["logprobs"]


def text_of(response):
    messages = [item for item in response["output"] if item["type"] == "message"]
    return "".join(part["text"] for item in messages for part in item["content"])
