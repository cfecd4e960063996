import asyncio

import pytest

from splitserve.core.errors import SplitserveError
from splitserve.loadtest.driver import Pacing, drive
from splitserve.loadtest.load.outline import PlannedRequest, Turn
from splitserve.loadtest.summary import Slo
from splitserve.loadtest.targets.connect import open_target


def text(content, reason=None):
    return {"choices": [{"index": 0, "text": content, "finish_reason": reason}]}


def delta(reason=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": reason}]}


def usage(tokens):
    return {"choices": [], "usage": {"prompt_tokens": 2, "completion_tokens": tokens}}


async def replay(mock, events, request=None):
    async def script(_):
        for event in events:
            yield event

    mock.script = script
    async with open_target(mock.url) as target:
        (record,) = await drive(target, [request or PlannedRequest(0, [1, 2], 3)])
    return record


A, END = text("a"), text("", "length")
STREAMS = {
    "the end comes by itself": ([A, A, A, END | {"usage": usage(3)["usage"]}], [1, 1, 1]),
    "the end carries a token": ([A, A, text("a", "length"), usage(3)], [1, 1, 1]),
    "tokens have no text": ([text(""), A, END, usage(3)], [1, 1, 1]),
    "a chunk holds several": ([A, text("aa", "length"), usage(3)], [1, 2]),
    "there is no usage": ([A, A, A, END], [1, 1, 1]),
    "a role comes first": (
        [delta(role="assistant", content=""), *[delta(content="a")] * 3, delta("length"), usage(3)],
        [1, 1, 1],
    ),
    "an event spans reads": (
        [b": ping\r\n\r\ndata:{", b'"choices":[{"text":"a"}]}\r\n\r\n', A, A, END, usage(3)],
        [1, 1, 1],
    ),
}


@pytest.mark.parametrize(("events", "chunk_tokens"), STREAMS.values(), ids=STREAMS)
async def test_tokens_are_counted_when(mock, events, chunk_tokens):
    record = await replay(mock, events)
    assert (record.error, record.output_tokens, record.chunk_tokens) == (None, 3, chunk_tokens)


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([A, text("", "stop"), usage(1)], "ended early"),
        ([A, text("", "stop")], "ended early"),
        ([A, END, usage(2)], "ended early"),
        ([A, A, A], "no finish_reason"),
        ([A, None], "broke mid-stream"),
        ([A, {"error": {"message": "out of\nmemory"}}], "out of memory"),
        ([b"data: <html>\n\n"], "not in OpenAI's format"),
        ([{"choices": 7}], "not in OpenAI's format"),
        ([b'{"choices": []}'], "no finish_reason"),
    ],
)
async def test_a_stream_that_is_not_whole_misses_its_slos(mock, events, cause):
    record = await replay(mock, events)
    assert cause in record.error and not Slo().met_by(record)


async def test_a_conversation_ends_at_its_first_error(mock):
    opening = [{"role": "user", "content": "hi"}]
    await replay(mock, [None], PlannedRequest(0, opening, 3, next_turns=(Turn(0, "more", 3),)))
    assert len(mock.bodies) == 1


async def test_a_silent_server_times_out(mock):
    async def script(_):
        yield await asyncio.Future()

    mock.script = script
    async with open_target(mock.url) as target:
        (record,) = await drive(target, [PlannedRequest(0, [1], 3)], Pacing(timeout_s=0.05))
    assert "timed out" in record.error


@pytest.mark.parametrize(("concurrency", "expected"), [(None, 120), (4, 4)])
async def test_as_many_are_open_as_the_pacing_allows(mock, concurrency, expected):
    open_now, peaks, full = [], [], asyncio.Event()

    async def script(body):
        open_now.append(body)
        peaks.append(len(open_now))
        if len(open_now) == expected:
            full.set()
        await full.wait()
        open_now.pop()
        async for event in mock.whole(body):
            yield event

    mock.script = script
    async with open_target(mock.url) as target:
        pacing = Pacing(concurrency=concurrency, timeout_s=30)
        records = await drive(target, [PlannedRequest(0, [1], 1)] * 120, pacing)
    assert max(peaks) == expected and [r.error for r in records] == [None] * 120


async def test_each_tenant_sends_its_own_key(mock):
    async with open_target(mock.url + "/v1", api_keys=["x", "y"]) as target:
        plan = [PlannedRequest(0, [1], 1, tenant) for tenant in range(3)]
        await drive(target, plan, Pacing(concurrency=1))
    assert mock.keys == ["Bearer x", "Bearer y", "Bearer x"]
    assert mock.bodies[0].items() >= {"model": "mock", "temperature": 0, "ignore_eos": True}.items()


@pytest.mark.parametrize("form", ["{}", "ftp://{}", "http://me:secret@{}", "http://{}/other"])
async def test_a_url_that_cannot_be_used_is_refused(mock, form):
    with pytest.raises(SplitserveError, match="URL") as refusal:
        async with open_target(form.format(mock.url.removeprefix("http://"))):
            pass
    assert "secret" not in str(refusal.value)


async def test_a_key_that_the_server_quotes_is_not_recorded(mock):
    async def script(_):
        yield {"error": f"{mock.keys[0]} is over its quota"}

    mock.script = script
    async with open_target(mock.url, api_keys=["hush-hush"]) as target:
        (record,) = await drive(target, [PlannedRequest(0, [1], 1)])
    assert "quota" in record.error and "hush" not in record.error
