"""Splits an answer's text into reasoning, content and tool calls, however it is cut into chunks."""

import json
import re
import string
import uuid
from collections.abc import Callable

from splitserve.outputs import Chunk, ToolCall
from splitserve.router.detokenizer import start_of_partial
from splitserve.router.markup import END_THINK, THINK, Markup

_CALL_HEAD = re.compile(
    r'\s*\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
State = Callable[[Chunk, bool], "State | None"]  # takes from the text; None waits for more


class MarkupReader:
    """The spacing around markers is dropped. What only looked like a call stays content."""

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._text = ""
        self._calls = 0
        self._trim = "\n" if markup.reasoning == "begun" else ""  # from the start of a section
        self._lead = ""  # what led up to a possible call
        self._brackets = _Brackets()
        states = {"none": self._answer, "possible": self._opening, "begun": self._thought}
        self._state: State = states[markup.reasoning]

    @property
    def in_reasoning(self) -> bool:
        """Whether the text read so far is reasoning, or may still turn out to be."""
        return self._state in (self._opening, self._thought)

    def read(self, chunk: Chunk) -> None:
        """Replace the chunk's text with what it turns out to be."""
        self._text += chunk.text
        chunk.text = ""
        while following := self._state(chunk, chunk.finish_reason is not None):
            self._state = following
        if self._calls and chunk.finish_reason == "stop" and self._state != self._arguments:
            chunk.finish_reason = "tool_calls"

    def _opening(self, _: Chunk, final: bool) -> State | None:
        found = self._skip(THINK, final)
        return None if found is None else self._thought if found else self._answer

    def _thought(self, chunk: Chunk, final: bool) -> State | None:
        text, found = self._until(END_THINK, final)
        chunk.reasoning_content += text
        self._trim = "\n" if found else self._trim
        return self._answer if found else None

    def _answer(self, _: Chunk, final: bool) -> State | None:
        if not self._markup.tool_names or self._markup.calls.opener:
            return self._content
        self._lead, self._brackets = "", _Brackets()
        return self._head

    def _content(self, chunk: Chunk, final: bool) -> State | None:
        opener = self._markup.calls.opener if self._markup.tool_names else ""
        text, found = self._until(opener, final)
        chunk.text += text
        self._brackets = _Brackets()
        return self._head if found else None

    def _head(self, chunk: Chunk, final: bool) -> State | None:
        """Arguments stream once the name is known. A call written otherwise waits for its end."""
        head = _CALL_HEAD.match(self._text)
        if head and head[1] in self._markup.tool_names:
            self._call(chunk, head[1], "")
            self._text, self._brackets = self._text[head.end() :], _Brackets()
            return self._arguments
        if not head and self._text.lstrip()[:1] in ("", "{"):
            end = self._brackets.end(self._text)
            if end is None and not final:
                return None
            if call := self._whole_call(self._text[:end]):
                self._call(chunk, *call)
                self._text = self._text[end:]
                return self._closing
        chunk.text += self._lead
        self._trim = "" if self._lead else self._trim
        return self._content

    def _arguments(self, chunk: Chunk, final: bool) -> State | None:
        end = self._brackets.end(self._text)
        piece, self._text = self._text[:end], "" if end is None else self._text[end:]
        self._brackets.read_chars = 0
        if piece and chunk.tool_calls:
            chunk.tool_calls[-1].arguments += piece
        elif piece:
            chunk.tool_calls.append(ToolCall(index=self._calls - 1, arguments=piece))
        return None if end is None else self._brace

    def _brace(self, _: Chunk, final: bool) -> State | None:
        """The call's own brace may be missing, or come after more keys."""
        if self._text.lstrip().startswith(","):
            if (end := _Brackets().end("{" + self._text)) is None:
                return None
            self._text = self._text[end - 2 :]
        return None if self._skip("}", final) is None else self._closing

    def _closing(self, _: Chunk, final: bool) -> State | None:
        found = self._skip(self._markup.calls.closer, final)
        self._trim = string.whitespace
        return None if found is None else self._answer

    def _call(self, chunk: Chunk, name: str, arguments: str) -> None:
        call_id = f"call_{uuid.uuid4().hex[:24]}"
        chunk.tool_calls.append(
            ToolCall(index=self._calls, id=call_id, name=name, arguments=arguments)
        )
        self._calls += 1

    def _whole_call(self, text: str) -> tuple[str, str] | None:
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return None
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", {}))
        if not isinstance(name, str) or name not in self._markup.tool_names:
            return None
        return name, arguments if isinstance(arguments, str) else json.dumps(arguments)

    def _skip(self, marker: str, final: bool) -> bool | None:
        """Whether the text went on with the marker, or None if it is too soon to tell."""
        text = self._text.lstrip()
        if text.startswith(marker):
            self._text, self._trim = text[len(marker) :], "\n"
            return True
        return None if marker.startswith(text) and not final else False

    def _until(self, marker: str, final: bool) -> tuple[str, bool]:
        """The text that is certain to come before the marker, and whether that was reached."""
        text = self._text.lstrip(self._trim)
        at = text.find(marker) if marker else -1
        if at >= 0:
            taken = text[:at].rstrip()
            self._lead, self._text = text[len(taken) : at + len(marker)], text[at + len(marker) :]
        else:
            taken = text if final or not marker else text[: start_of_partial(text, marker)].rstrip()
            self._text = text[len(taken) :]
        self._trim = "" if taken else self._trim
        return taken, at >= 0


class _Brackets:
    """Finds where a JSON object ends, in a text that is still growing."""

    def __init__(self) -> None:
        self.read_chars = 0
        self._depth = 0
        self._quoted = self._escaped = False

    def end(self, text: str) -> int | None:
        for char in text[self.read_chars :]:
            self.read_chars += 1
            if self._quoted:
                self._quoted = self._escaped or char != '"'
                self._escaped = not self._escaped and char == "\\"
            elif char == '"':
                self._quoted = True
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    return self.read_chars
        return None
