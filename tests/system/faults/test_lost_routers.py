"""A stream outlives `kill -9` of its router, with the real `curl` and the real command."""

import asyncio
import collections
import contextlib
import json
import subprocess
import tempfile
from pathlib import Path

from support.checkpoints import write_checkpoint
from support.processes import COMMAND
from support.real_clusters import real_cluster
from support.waiting import until

SECRET = "s" * 32
CHAT = {"messages": [{"role": "user", "content": "Go"}], "seed": 3}
CHAT |= {"stream": True, "stream_options": {"include_usage": True}}
WORD = {"type": "string", "pattern": "^[a-z]{30}$"}
NOTE = {"type": "object", "properties": {"word": WORD}, "required": ["word"]}
TOOL = {"type": "function", "function": {"name": "note", "parameters": NOTE, "strict": True}}
CALL = CHAT | {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "note"}}}


@contextlib.contextmanager
def running(*command):
    """Gives the process, and a function that reads its output so far."""
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, stdout=file) as process:
        try:
            yield process, Path(file.name).read_bytes
        finally:
            process.kill()


def curl(router, body, *flags):
    url = f"{router.url}/v1/chat/completions"
    return running("curl", "-fsN", "--noproxy", "*", url, "-d", json.dumps(body), *flags)


async def output_of(started):
    with started as (process, output):
        await until(lambda: process.poll() is not None)
        assert process.returncode == 0
        return output()


def events_of(output):
    """Each whole event's fields."""
    *whole, _ = output.split(b"\n\n")
    return [dict(line.decode().split(": ", 1) for line in each.split(b"\n")) for each in whole]


def joined(events):
    """Each choice's text, arguments and finish reasons, the usage, and how many ids there are."""
    answer, ids = collections.defaultdict(str), set()
    for chunk in (json.loads(event["data"]) for event in events if event["data"] != "[DONE]"):
        ids.add(chunk["id"])
        if usage := chunk.get("usage"):
            answer["usage"] += f"{usage['prompt_tokens']} in, {usage['completion_tokens']} out"
        for choice in chunk["choices"]:
            index, delta = choice["index"], choice["delta"]
            answer[index, "text"] += delta.get("content") or ""
            answer[index, "end"] += choice["finish_reason"] or ""
            for call in delta.get("tool_calls") or ():
                answer[index, "name"] += call["function"].get("name") or ""
                answer[index, "arguments"] += call["function"].get("arguments") or ""
    return answer | {"ids": len(ids)}


async def step_until(worker, condition):
    """Lets a braked worker take one step at a time, and leaves it braked."""
    while not condition():
        worker.brake(after_steps=1)
        await worker.held()
        await asyncio.sleep(0.01)


async def test_curl_and_the_command_go_on_at_a_second_router(tmp_path):
    model = write_checkpoint(tmp_path, max_position_embeddings=1024)  # a tool needs a long prompt
    async with real_cluster(
        model, ["colocated-0"], cluster_secret=SECRET, kv_blocks=128
    ) as cluster:
        worker, second = cluster["colocated-0"], cluster.router

        async def resume(body, is_far_enough):
            first = await cluster.add_router()
            expected = joined(events_of(await output_of(curl(second, body))))
            worker.brake()
            with curl(first, body) as (process, output):
                await step_until(worker, lambda: is_far_enough(joined(events_of(output()))))
                await first.kill()
                await until(lambda: process.poll() is not None)
                before = events_of(output())
            assert process.returncode != 0
            assert not any(joined(before)[index, "end"] for index in range(body.get("n", 1)))
            worker.release()
            header = f"Last-Event-ID: {before[-1]['id']}"
            after = events_of(await output_of(curl(second, body, "-H", header)))
            assert after[-1]["data"] == "[DONE]" and joined(before + after) == expected
            return expected

        text = CHAT | {"max_tokens": 100, "ignore_eos": True}
        await resume(text, lambda answer: len(answer[0, "text"]) > 5)
        three = await resume(text | {"n": 3}, lambda a: all(a[i, "text"] for i in range(3)))
        assert len({three[i, "text"] for i in range(3)}) == 3
        calls = await resume(
            CALL | {"n": 2}, lambda a: all(len(a[i, "arguments"]) > 15 for i in range(2))
        )
        assert calls[0, "name"] == "note" and len(json.loads(calls[1, "arguments"])["word"]) == 30

        first = await cluster.add_router()
        generate = [*COMMAND, "generate", "Go", "--max-tokens", "60", "--address"]
        expected = await output_of(running(*generate, second.address))
        worker.brake()
        with running(*generate, f"{first.address},{second.address}") as (process, output):
            await step_until(worker, output)
            await first.kill()
            assert len(output()) < len(expected) / 2
            worker.release()
            await until(lambda: process.poll() is not None)
            assert process.returncode == 0 and output() == expected
        await cluster.clean()
