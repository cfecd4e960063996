"""Puts an answer's tool calls into its chunks, and gives each an id."""

import hashlib
import re

from splitserve.core.outputs import Chunk, ToolCall
from splitserve.text.formats.layout import ID_CHARS
from splitserve.text.formats.whole_calls import ParsedCall
from splitserve.text.markup import Markup

SHORT_ID = re.compile(rf"[A-Za-z0-9]{{{ID_CHARS}}}")


class ReportedCalls:
    def __init__(self, markup: Markup, answer_id: str) -> None:
        self._markup = markup
        self._answer_id = answer_id
        self._ids: set[str] = set()
        self._in_thought: set[ParsedCall] = set()

    @property
    def count(self) -> int:
        return len(self._ids)

    @property
    def has_any_in_thought(self) -> bool:
        return bool(self._in_thought)

    def add(self, chunk: Chunk, name: str, own_id: str) -> None:
        """The model's own id is kept if it is new, so that the next prompt has what it wrote."""
        call_id = own_id
        if not SHORT_ID.fullmatch(own_id) or own_id in self._ids or own_id in self._markup.past_ids:
            digits = hashlib.sha256(f"{self._answer_id} {self.count}".encode()).hexdigest()[:24]
            call_id = digits[:ID_CHARS] if self._markup.calls.ids == "short" else f"call_{digits}"
        chunk.tool_calls.append(ToolCall(index=self.count, id=call_id, name=name))
        self._ids.add(call_id)

    def extend(self, chunk: Chunk, arguments: str) -> None:
        """Of the last call."""
        if arguments and chunk.tool_calls:
            chunk.tool_calls[-1].arguments += arguments
        elif arguments:
            chunk.tool_calls.append(ToolCall(index=self.count - 1, arguments=arguments))

    def add_whole(self, chunk: Chunk, call: ParsedCall, own_id: str, in_thought: bool) -> None:
        """A model that writes a call in its thought and again after it means one call."""
        if call.canonical() not in self._in_thought:
            self.add(chunk, call.name, own_id)
            self.extend(chunk, call.arguments)
        if in_thought:
            self._in_thought.add(call.canonical())
