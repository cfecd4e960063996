"""What a later turn of a long conversation costs a router, in front of instant workers."""

import inspect
import itertools
import json
import statistics
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from typing import Any

import orjson

from benchmarks.cpu.instant_worker import instant_workers
from benchmarks.cpu.router_cost import cpu_s, router_of
from benchmarks.cpu.servers import call, http_session, redis
from benchmarks.table import figure
from splitserve.core.errors import SplitserveError
from splitserve.core.requests.chat import Chat
from splitserve.models.checkpoint import fetch_description
from splitserve.router.api.openai.requests import read_request
from splitserve.text.tokenizer import Tokenizer

Message = dict[str, Any]
_TOKENS, _RESULT_CHARS, _TURNS = 60_000, 3300, 200
_PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": name, "parameters": _PATH}}
    for name in ("read", "write", "edit", "search", "list", "run", "fetch", "plan")
]


async def long_turn_rows(model: str) -> list[list[str]]:
    """Each timed turn adds a new call and its result to one history of such turns."""
    tokenizer, turns = Tokenizer(fetch_description(model, None)), _turns()
    async with AsyncExitStack() as stack:
        workers = stack.enter_context(instant_workers(model, 2, max_model_len=2 * _TOKENS))
        redis_url = stack.enter_context(redis())
        router = await stack.enter_async_context(router_of(model, workers.addresses, redis_url))
        http = await stack.enter_async_context(http_session(router.url))

        async def tokenize(messages: list[Message]) -> list[int]:
            reply = await call(http, "/tokenize", {"messages": messages, "tools": _TOOLS})
            return list(reply["tokens"])

        async def ask_ms(messages: list[Message], **options: object) -> float:
            body = orjson.dumps({"messages": messages, "tools": _TOOLS, "max_tokens": 1, **options})
            began_s = time.perf_counter()
            async with http.post("/v1/chat/completions", data=body) as response:
                await response.read()
            return (time.perf_counter() - began_s) * 1e3

        history = [{"role": "user", "content": "Find the fault."}]
        while len(ids := await tokenize(history)) < _TOKENS:
            history += next(turns)
        text = (await call(http, "/detokenize", {"tokens": ids}))["prompt"]
        if ids != tokenizer.encode(text, False):
            raise SplitserveError("the ids of a later turn differ from those of the whole prompt")
        first_ms = [await ask_ms(history, cache_salt=str(salt)) for salt in range(5)]
        await ask_ms(history)
        before_s = cpu_s(router.process)
        later_ms = [await ask_ms(history + next(turns)) for _ in range(_TURNS)]
        busy_ms = (cpu_s(router.process) - before_s) * 1e3 / _TURNS
    reading_ms = [_reading_ms(tokenizer, history + next(turns)) for _ in range(_TURNS)]
    size = f"{len(ids):,} tokens in {len(history)} messages"
    return [
        figure(f"{size}, never seen: median reply", statistics.median(first_ms), " ms", 0),
        figure("a later turn: median reply", statistics.median(later_ms), " ms", 1),
        figure("a later turn: the router's mean CPU time", busy_ms, " ms", 1),
        figure("of that, from the body to its ids", statistics.median(reading_ms), " ms", 1),
    ]


def _reading_ms(tokenizer: Tokenizer, messages: list[Message]) -> float:
    """The router's own steps, in this process."""
    body = orjson.dumps({"messages": messages, "tools": _TOOLS})
    began_s = time.process_time()
    (chat,) = read_request(body, set(), chat=True).prompts
    assert isinstance(chat, Chat)
    tokenizer.encode_chat(tokenizer.template.render(chat)[0], False)
    return (time.process_time() - began_s) * 1e3


def _turns() -> Iterator[list[Message]]:
    """The results are source code, as a coding agent's are. No two are alike."""
    source = "".join(map(inspect.getsource, (inspect, statistics, json.decoder)))
    for number in itertools.count():
        start = number * _RESULT_CHARS % (len(source) - _RESULT_CHARS)
        function = {"name": "read", "arguments": json.dumps({"path": f"src/{number}.py"})}
        calls = [{"id": f"call_{number}", "type": "function", "function": function}]
        result = f"# {number}\n{source[start : start + _RESULT_CHARS]}"
        yield [
            {"role": "assistant", "content": "I will read it.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": f"call_{number}", "content": result},
        ]
