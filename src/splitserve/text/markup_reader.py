"""Splits an answer's text into reasoning, content and tool calls, however it is cut into chunks."""

import secrets
import string
from collections.abc import Callable

from splitserve.core.outputs import Chunk, ToolCall
from splitserve.text.detokenizer import start_of_partial
from splitserve.text.markup import (
    ARGS,
    END_THINK,
    MISTRAL_ID_CHARS,
    PYTHON_TAG,
    THINK,
    Markup,
    ObjectScanner,
    ParsedCall,
    match_head,
    may_be_named_head,
    may_be_object_head,
    parse_call,
)

# A state moves text into the chunk and returns the next state, or None to wait for more text.
State = Callable[[Chunk], "State | None"]
_AFTER_A_CALL = string.whitespace + ",]}"  # of a list of calls, or a brace too many


class MarkupReader:
    """A state machine, whose states are the methods from `_at_start` to `_after_call`.

        start -> thought -> answer -> content -> opener -> head -> arguments -> after the call

    A call may also begin inside a thought, and then the thought goes on after it. What only looked
    like a call stays text. The spacing around markers is dropped, and so is markup that
    `max_tokens` cut short.
    """

    def __init__(self, markup: Markup) -> None:
        self._markup = markup
        self._opener = markup.calls.opener if markup.tool_names else ""
        self._pending = ""  # text that is not yet known to be reasoning, content or a call
        self._call_count = 0
        self._calls_in_thought: set[ParsedCall] = set()
        self._thinking = markup.reasoning != "none"
        self._trim = "\n" if markup.reasoning == "begun" else ""  # dropped from a section's start
        self._lead = ""  # the opener and its spacing, which are text after all if no call follows
        self._scanner = ObjectScanner()
        states = {"none": self._at_answer, "possible": self._at_start, "begun": self._in_thought}
        self._state: State = states[markup.reasoning]

    def read(self, chunk: Chunk) -> None:
        """Replace the chunk's text with what it turns out to be."""
        self._pending += chunk.text
        chunk.text = ""
        while following := self._state(chunk):
            self._state = following
        if self._call_count and chunk.finish_reason == "stop" and self._state != self._in_arguments:
            chunk.finish_reason = "tool_calls"

    def _at_start(self, chunk: Chunk) -> State | None:
        text = self._pending.lstrip()
        if text.startswith(THINK):
            self._pending = text.removeprefix(THINK)
            self._trim = "\n"
            return self._in_thought
        if THINK.startswith(text) and (chunk.finish_reason is None or self._is_cut(text, chunk)):
            return None
        self._thinking = False
        return self._at_answer

    def _in_thought(self, chunk: Chunk) -> State | None:
        """A model may call a tool without ending its thought. Under a grammar, that is a draft."""
        opener = "" if self._markup.constrained else self._opener
        text, found = self._take_until(chunk, END_THINK, opener)
        chunk.reasoning_content += text
        if found == END_THINK:
            self._thinking = False
            self._trim = "\n"
            return self._at_answer
        return self._after_opener if found else None

    def _at_answer(self, _: Chunk) -> State | None:
        if self._opener or not self._markup.tool_names:
            return self._in_content
        return self._begin_call(lead="")

    def _in_content(self, chunk: Chunk) -> State | None:
        text, found = self._take_until(chunk, self._opener)
        chunk.text += text
        return self._after_opener if found else None

    def _after_opener(self, chunk: Chunk) -> State | None:
        """One opener may stand before a JSON list of calls."""
        text = self._pending.lstrip()
        if not text:
            return self._keep_as_text(chunk) if chunk.finish_reason == "stop" else None
        if text.startswith("["):
            self._lead += self._pending.removesuffix(text) + "["
            self._pending = text[1:]
        return self._begin_call(self._lead)

    def _in_head(self, chunk: Chunk) -> State | None:
        """Arguments stream once the name is known. Any other call waits for its end."""
        if not self._opener:
            self._pending = self._pending.removeprefix(PYTHON_TAG)
        text = self._pending
        markup = self._markup
        is_final = chunk.finish_reason is not None
        if self._thinking:  # what began like a call ends with the thought, at the latest
            text, ended, _ = text.partition(END_THINK)
            is_final = is_final or bool(ended)
        head = match_head(text, markup)
        is_object = text.lstrip()[:1] in ("", "{")
        is_certain = head and (self._opener or head.name in markup.tool_names)
        if head and is_certain and not (self._thinking or self._calls_in_thought):
            self._emit_call(chunk, head.name, "")
            self._pending = text[head.end :]
            self._scanner = ObjectScanner()
            return self._in_arguments
        if head or is_object:
            end = self._scanner.end(text)
            if end is None and (not is_final or self._is_cut_call(chunk)):
                return None
            if call := parse_call(text[:end], markup):
                self._emit_whole_call(chunk, call)
                self._pending = self._pending[end:]
                return self._after_call
        elif markup.calls.is_mistral and may_be_named_head(text):
            is_cut = ARGS in text or chunk.finish_reason == "length"
            return None if is_cut or not is_final else self._keep_as_text(chunk)
        return self._keep_as_text(chunk)

    def _in_arguments(self, chunk: Chunk) -> State | None:
        end = self._scanner.end(self._pending)
        piece = self._pending[:end]
        self._pending = self._pending[len(piece) :]
        self._scanner.read_chars = 0
        if piece and chunk.tool_calls:
            chunk.tool_calls[-1].arguments += piece
        elif piece:
            chunk.tool_calls.append(ToolCall(index=self._call_count - 1, arguments=piece))
        return None if end is None else self._after_arguments

    def _after_arguments(self, _: Chunk) -> State | None:
        """Skips the keys that follow the arguments, such as Mistral's id."""
        rest = self._pending.lstrip(string.whitespace + ",")
        if not rest:
            return None
        if rest.startswith('"') and self._pending.lstrip().startswith(","):
            if (end := ObjectScanner().end("{" + rest)) is None:
                return None
            self._pending = rest[end - 1 :]
        return self._after_call

    def _after_call(self, _: Chunk) -> State | None:
        text = self._pending.lstrip(_AFTER_A_CALL)
        closer = self._markup.calls.closer
        if text.startswith("{"):
            self._pending = text
            return self._begin_call(lead="")
        if closer.startswith(text) and (text != closer or not text):
            return None
        self._pending = text.removeprefix(closer)
        self._trim = string.whitespace
        return self._in_thought if self._thinking else self._at_answer

    def _begin_call(self, lead: str) -> State:
        self._lead = lead
        self._scanner = ObjectScanner()
        return self._in_head

    def _keep_as_text(self, chunk: Chunk) -> State:
        # Mistral's opener is a special token, which is never part of the text.
        lead = self._lead.replace(self._opener, "") if self._markup.calls.is_mistral else self._lead
        if lead:
            self._trim = ""
        if self._thinking:
            chunk.reasoning_content += lead
            return self._in_thought
        chunk.text += lead
        return self._in_content

    def _emit_whole_call(self, chunk: Chunk, call: ParsedCall) -> None:
        """A model that writes a call in its thought and again after it means one call."""
        if call.canonical() not in self._calls_in_thought:
            self._emit_call(chunk, *call)
        if self._thinking:
            self._calls_in_thought.add(call.canonical())

    def _emit_call(self, chunk: Chunk, name: str, arguments: str) -> None:
        digits = secrets.token_hex(12)
        call_id = digits[:MISTRAL_ID_CHARS] if self._markup.calls.is_mistral else f"call_{digits}"
        chunk.tool_calls.append(
            ToolCall(index=self._call_count, id=call_id, name=name, arguments=arguments)
        )
        self._call_count += 1

    def _is_cut(self, partial_marker: str, chunk: Chunk) -> bool:
        """Whether `max_tokens` cut a marker short. A lone bracket is text, but for a grammar's."""
        shortest = 1 if self._markup.constrained else 2
        return chunk.finish_reason == "length" and len(partial_marker) >= shortest

    def _is_cut_call(self, chunk: Chunk) -> bool:
        """Whether the open object at the answer's end is markup that `max_tokens` cut short."""
        if self._thinking or chunk.finish_reason != "length":
            return False
        if self._opener or self._call_count:
            return True
        names = self._markup.tool_names
        is_head = match_head(self._pending, self._markup) or may_be_object_head(
            self._pending, names
        )
        return bool(is_head) and self._is_cut(self._pending.strip(), chunk)

    def _take_until(self, chunk: Chunk, *markers: str) -> tuple[str, str]:
        """The text that is certain to come before any marker, and the marker if one was reached."""
        text = self._pending.lstrip(self._trim)
        markers = tuple(filter(None, markers))
        places = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
        at, found = min(places, default=(0, ""))
        if found:
            taken = text[:at].rstrip()
            self._lead = text[len(taken) : at + len(found)]
            self._pending = text[at + len(found) :]
        else:
            at = min((start_of_partial(text, marker) for marker in markers), default=len(text))
            waits = markers and (chunk.finish_reason is None or self._is_cut(text[at:], chunk))
            taken = text[:at].rstrip() if waits else text
            self._pending = text[len(taken) :]
        if taken:
            self._trim = ""
        return taken, found
