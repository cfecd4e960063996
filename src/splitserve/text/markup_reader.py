"""Splits an answer's text into reasoning, content and tool calls, however it is cut into chunks."""

import secrets
import string
from collections.abc import Callable

from splitserve.core.outputs import Chunk, ToolCall
from splitserve.text.call_syntax import (
    Brackets,
    Call,
    match_head,
    may_be_named_head,
    may_be_object_head,
    meaning,
    parse_call,
)
from splitserve.text.markup import ARGS, END_THINK, MISTRAL_ID_CHARS, PYTHON_TAG, THINK, Markup
from splitserve.text.stop_strings import start_of_partial

State = Callable[[Chunk, bool], "State | None"]  # takes from the text; None waits for more
_AFTER_A_CALL = string.whitespace + ",]}"  # of a list of calls, or a brace too many


class MarkupReader:
    """What only looked like a call stays text.

    The spacing around markers is dropped, and so is markup that `max_tokens` cut short.
    """

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._opener = markup.calls.opener if markup.tool_names else ""
        self._text = ""
        self._calls = 0
        self._calls_in_thought: set[Call] = set()
        self._thinking = markup.reasoning != "none"
        self._trim = "\n" if markup.reasoning == "begun" else ""  # from the start of a section
        self._lead = ""  # what led up to a possible call
        self._brackets = Brackets()
        states = {"none": self._answer, "possible": self._opening, "begun": self._thought}
        self._state: State = states[markup.reasoning]

    def read(self, chunk: Chunk) -> None:
        """Replace the chunk's text with what it turns out to be."""
        self._text += chunk.text
        chunk.text = ""
        while following := self._state(chunk, chunk.finish_reason is not None):
            self._state = following
        if self._calls and chunk.finish_reason == "stop" and self._state != self._arguments:
            chunk.finish_reason = "tool_calls"

    def _opening(self, chunk: Chunk, final: bool) -> State | None:
        text = self._text.lstrip()
        if text.startswith(THINK):
            self._text, self._trim = text.removeprefix(THINK), "\n"
            return self._thought
        if THINK.startswith(text) and (not final or self._is_cut(text, chunk)):
            return None
        self._thinking = False
        return self._answer

    def _thought(self, chunk: Chunk, final: bool) -> State | None:
        """A model may call a tool without ending its thought. Under a grammar, that is a draft."""
        opener = "" if self._markup.constrained else self._opener
        text, found = self._until(chunk, END_THINK, opener)
        chunk.reasoning_content += text
        if found == END_THINK:
            self._thinking, self._trim = False, "\n"
            return self._answer
        return self._list if found else None

    def _answer(self, _: Chunk, final: bool) -> State | None:
        if self._opener or not self._markup.tool_names:
            return self._content
        self._lead, self._brackets = "", Brackets()
        return self._head

    def _content(self, chunk: Chunk, final: bool) -> State | None:
        text, found = self._until(chunk, self._opener)
        chunk.text += text
        return self._list if found else None

    def _list(self, chunk: Chunk, final: bool) -> State | None:
        """One opener may stand before a JSON list of calls."""
        text = self._text.lstrip()
        if not text:
            return self._no_call(chunk) if chunk.finish_reason == "stop" else None
        if text.startswith("["):
            self._lead, self._text = self._lead + self._text.removesuffix(text) + "[", text[1:]
        self._brackets = Brackets()
        return self._head

    def _head(self, chunk: Chunk, final: bool) -> State | None:
        """Arguments stream once the name is known. Any other call waits for its end."""
        if not self._opener:
            self._text = self._text.removeprefix(PYTHON_TAG)
        text, markup = self._text, self._markup
        if self._thinking:  # what began like a call ends with the thought, at the latest
            text, ended, _ = text.partition(END_THINK)
            final = final or bool(ended)
        head = match_head(text, markup)
        is_object = text.lstrip()[:1] in ("", "{")
        is_certain = head and (self._opener or head[0] in markup.tool_names)
        if head and is_certain and not (self._thinking or self._calls_in_thought):
            self._call(chunk, head[0], "")
            self._text, self._brackets = text[head[1] :], Brackets()
            return self._arguments
        if head or is_object:
            end = self._brackets.end(text)
            if end is None and (not final or self._is_cut_call(chunk)):
                return None
            if call := parse_call(text[:end], markup):
                self._whole_call(chunk, call)
                self._text = self._text[end:]
                return self._closing
        elif markup.calls.is_mistral and may_be_named_head(text):
            is_cut = ARGS in text or chunk.finish_reason == "length"
            return None if is_cut or not final else self._no_call(chunk)
        return self._no_call(chunk)

    def _no_call(self, chunk: Chunk) -> State:
        # Mistral's opener is a special token, which is never part of the text.
        lead = self._lead.replace(self._opener, "") if self._markup.calls.is_mistral else self._lead
        self._trim = "" if lead else self._trim
        if self._thinking:
            chunk.reasoning_content += lead
            return self._thought
        chunk.text += lead
        return self._content

    def _arguments(self, chunk: Chunk, final: bool) -> State | None:
        end = self._brackets.end(self._text)
        piece, self._text = self._text[:end], "" if end is None else self._text[end:]
        self._brackets.read_chars = 0
        if piece and chunk.tool_calls:
            chunk.tool_calls[-1].arguments += piece
        elif piece:
            chunk.tool_calls.append(ToolCall(index=self._calls - 1, arguments=piece))
        return None if end is None else self._more_keys

    def _more_keys(self, _: Chunk, final: bool) -> State | None:
        """After the arguments, such as Mistral's id."""
        rest = self._text.lstrip(string.whitespace + ",")
        if not rest:
            return None
        if rest.startswith('"') and self._text.lstrip().startswith(","):
            if (end := Brackets().end("{" + rest)) is None:
                return None
            self._text = rest[end - 1 :]
        return self._closing

    def _closing(self, _: Chunk, final: bool) -> State | None:
        text, closer = self._text.lstrip(_AFTER_A_CALL), self._markup.calls.closer
        if text.startswith("{"):
            self._text, self._lead, self._brackets = text, "", Brackets()
            return self._head
        if closer.startswith(text) and (text != closer or not text):
            return None
        self._text, self._trim = text.removeprefix(closer), string.whitespace
        return self._thought if self._thinking else self._answer

    def _whole_call(self, chunk: Chunk, call: Call) -> None:
        """A model that writes a call in its thought and again after it means one call."""
        if meaning(call) not in self._calls_in_thought:
            self._call(chunk, *call)
        if self._thinking:
            self._calls_in_thought.add(meaning(call))

    def _call(self, chunk: Chunk, name: str, arguments: str) -> None:
        digits = secrets.token_hex(12)
        call_id = digits[:MISTRAL_ID_CHARS] if self._markup.calls.is_mistral else f"call_{digits}"
        chunk.tool_calls.append(
            ToolCall(index=self._calls, id=call_id, name=name, arguments=arguments)
        )
        self._calls += 1

    def _is_cut(self, partial_marker: str, chunk: Chunk) -> bool:
        """One bracket is more likely text, unless a grammar asked for it."""
        shortest = 1 if self._markup.constrained else 2
        return chunk.finish_reason == "length" and len(partial_marker) >= shortest

    def _is_cut_call(self, chunk: Chunk) -> bool:
        """Whether the open object at the answer's end is markup that `max_tokens` cut short."""
        if self._thinking or chunk.finish_reason != "length":
            return False
        if self._opener or self._calls:
            return True
        names = self._markup.tool_names
        is_head = match_head(self._text, self._markup) or may_be_object_head(self._text, names)
        return bool(is_head) and self._is_cut(self._text.strip(), chunk)

    def _until(self, chunk: Chunk, *markers: str) -> tuple[str, str]:
        """The text that is certain to come before any marker, and the marker if one was reached."""
        text, markers = self._text.lstrip(self._trim), tuple(filter(None, markers))
        places = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
        at, found = min(places, default=(0, ""))
        if found:
            taken = text[:at].rstrip()
            self._lead, self._text = text[len(taken) : at + len(found)], text[at + len(found) :]
        else:
            at = min((start_of_partial(text, marker) for marker in markers), default=len(text))
            waits = markers and (chunk.finish_reason is None or self._is_cut(text[at:], chunk))
            taken = text[:at].rstrip() if waits else text
            self._text = text[len(taken) :]
        self._trim = "" if taken else self._trim
        return taken, found
