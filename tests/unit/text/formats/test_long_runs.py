"""A model that repeats one character must not make the reader go over the same text each time."""

import pytest

from splitserve.core.outputs import Chunk
from splitserve.text.formats import known
from splitserve.text.formats.arguments import JsonArguments
from splitserve.text.formats.patterns import LayoutPattern
from splitserve.text.markup import Markup
from splitserve.text.markup_reader import MarkupReader

CALL = '<tool_call>{"name": "f", "arguments": {}'
VALUE = "<tool_call><function=f><parameter=a>"
SIZE = 64_000


class CountingReader(MarkupReader):
    """Adds up the waiting text that its states are given."""

    work = 0

    @property
    def _state(self):
        self.work += len(self._pending)
        return self._current

    @_state.setter
    def _state(self, state):
        self._current = state


def stream(calls, text):
    reader = CountingReader(Markup("possible", calls, {"f": None}))
    chunks = [Chunk(text=text[at : at + 4], token_ids=[]) for at in range(0, len(text), 4)]
    chunks[-1].finish_reason = "stop"
    for chunk in chunks:
        reader.read(chunk)
    return reader.work, "".join(chunk.text for chunk in chunks)


@pytest.mark.parametrize(
    ("calls", "start", "char"),
    [
        (known.HERMES, "", " "),
        (known.HERMES, "<think>a", "\n"),
        (known.HERMES, "<tool_call>", " "),
        (known.HERMES, '<tool_call>{"a": "', "a"),
        (known.HERMES, CALL, ","),
        (known.HERMES, CALL + ', "why": "', "a"),
        (known.HERMES, CALL + "}", "]"),
        (known.QWEN_XML, VALUE[:-1], " "),
        (known.QWEN_XML, VALUE + "</function>", "a"),
        (known.PYTHONIC, "[f(a=[", "1"),
    ],
    ids=lambda value: value[-12:] if isinstance(value, str) else "",
)
def test_work_is_linear(calls, start, char):
    """Reading all of it for each chunk would be 8,000 times its size."""
    assert stream(calls, start + char * SIZE)[0] < 500 * SIZE


@pytest.mark.parametrize(
    ("calls", "kept"),
    [(known.GLM47, "<tool_call>"), (known.MISTRAL_NAMED, "")],
    ids=["glm", "mistral"],
)
def test_an_endless_head_is_content(calls, kept):
    rest = "f" + " " * SIZE + "{}"
    assert stream(calls, calls.opener + rest)[1] == kept + rest


def test_openers_in_an_endless_object_are_not_each_read_to_the_end(monkeypatch):
    lengths, read = [], JsonArguments.read

    def counted(reader, text, is_last=False):
        piece, used = read(reader, text, is_last)
        lengths.append(used)
        return piece, used

    monkeypatch.setattr(JsonArguments, "read", counted)
    assert stream(known.MISTRAL_LIST, "[TOOL_CALLS]{" * 1000)[1] == "{" * 1000
    assert 13_000 < sum(lengths) < 10 * 13_000


def test_a_pattern_reads_spacing_once():
    """With backtracking, this would take hours."""
    pattern, text = LayoutPattern("$name", ["{"]), "f" + " " * 4_000_000 + "!"
    assert not pattern.match(text) and not pattern.may_match(text)
