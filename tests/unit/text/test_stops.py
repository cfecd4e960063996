"""A stop string ends an answer's content. It does not fire in its reasoning or in its calls."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

from splitserve.core.outputs import Route, Usage, join_chunks
from splitserve.core.requests.sampling import RequestOptions
from splitserve.router.streams.answer import Answer
from splitserve.text.formats.known import HERMES
from splitserve.text.markup import Markup
from splitserve.text.tokenizer import Tokenizer

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "END"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("reasoning", "written", "stop", "expected"),
    [
        ("begun", "a END b</think>\n\nc END d", "END", ("a END b", "c ", [], "stop")),
        ("possible", "<think>\na\nb\n</think>\n\nc\nd", "\n", ("a\nb", "c", [], "stop")),
        ("possible", "<table> a", "<table", ("", "", [], "stop")),
        ("begun", "a EN</think>D b", "END", ("a EN", "D b", [], "length")),
        ("none", f"{CALL} a END b", "END", ("", "a ", ['{"a": "END"}'], "tool_calls")),
        ("none", f"a END {CALL}", "END", ("", "a ", [], "stop")),
    ],
)
async def test_only_content_is_searched(tiny, reasoning, written, stop, expected):
    tokenizer = Tokenizer(Path(tiny))
    ids = tokenizer.encode(written, False)
    request = SimpleNamespace(
        id="0",
        prompt_ids=[1],
        sampling=RequestOptions(stop=stop),
        markup=Markup(reasoning, HERMES, {"f": None}),
        max_tokens=len(ids),
        stop_token_ids=frozenset(),
    )
    answer, chunks = Answer(request, asyncio.Event(), 0, tokenizer), []
    while not answer.finish_reason:
        answer.on_tokens([ids[len(chunks)]])
        chunks.append(answer.take_chunk(answer))
    chunks[-1].usage, chunks[-1].route = Usage, Route
    (choice,) = join_chunks(chunks).choices
    arguments = [call.arguments for call in choice.tool_calls]
    assert (choice.reasoning_content, choice.text, arguments, choice.finish_reason) == expected
