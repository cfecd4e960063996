"""Turns chunks into a response's output items. One item ends before the next begins."""

from collections.abc import Mapping

from splitserve.core.outputs import Chunk, Logprob, ToolCall
from splitserve.router.api.responses.items import MAX_ITEMS, Item, item_id
from splitserve.router.api.responses.output_items import (
    Event,
    OpenCall,
    OpenCustomCall,
    OpenItem,
    OpenMessage,
    OpenReasoning,
)
from splitserve.router.api.responses.tools import Callee


class Output:
    """A chunk does not say whether its text came before its calls or after.

    So a new call that comes with text waits for the next chunk of a call, and text waits until an
    open call is whole. A resumed stream has fewer and longer chunks, and must reach the same state:
    nothing here may depend on where a run of text, of reasoning or of one call is cut.
    """

    def __init__(
        self,
        response_id: str,
        callees: Mapping[str, Callee],
        packs_thoughts: bool,
        unwritten_ids: frozenset[int],
    ) -> None:
        self.items: list[Item] = []  # those that have ended
        self._response_id = response_id
        self._callees = callees
        self._packs_thoughts = packs_thoughts
        self._unwritten_ids = unwritten_ids  # of tokens that give no text, and so get no logprob
        self._open: OpenItem | None = None
        self._id = ""  # of the open item
        self._call_index = -1  # of the last call that began
        self._events: list[Event] = []
        self._thought = self._text = ""
        self._calls: list[ToolCall] = []
        self._logprobs: list[Logprob] = []

    def add(self, chunk: Chunk) -> list[Event]:
        self._thought += chunk.reasoning_content
        self._text += chunk.text
        if chunk.text or not (chunk.reasoning_content or chunk.tool_calls):
            self._logprobs += [e for e in chunk.logprobs if e.token_id not in self._unwritten_ids]
        else:
            self._logprobs.clear()
        for piece in chunk.tool_calls:
            if piece.index > self._call_index:
                self._calls.append(piece)
            elif isinstance(self._open, OpenCall):
                self._tell(self._open.add(piece.arguments))
        if not (chunk.text or chunk.reasoning_content):
            if chunk.tool_calls and self._calls:
                self._write_waiting()
        elif self._calls or not isinstance(self._open, OpenCall) or self._open.is_whole:
            self._write_prose()
        return self._take_events()

    def end(self, status: str) -> list[Event]:
        """The status is that of the last item, unless that is a whole call."""
        self._write_waiting()
        if not self._open and status == "completed":
            self._begin(OpenMessage())
        if self._logprobs and isinstance(self._open, OpenMessage):
            self._tell(self._open.add("", self._logprobs))
        is_whole_call = isinstance(self._open, OpenCall) and self._open.is_whole
        self._end_item("completed" if is_whole_call else status)
        return self._take_events()

    def _write_waiting(self) -> None:
        self._write_prose()
        for piece in self._calls:
            if piece.index > self._call_index:
                self._call_index = piece.index
                callee = self._callees.get(piece.name, Callee(piece.name))
                self._begin((OpenCustomCall if callee.is_custom else OpenCall)(piece.id, callee))
            assert self._open
            self._tell(self._open.add(piece.arguments))
        self._calls.clear()

    def _write_prose(self) -> None:
        if self._thought:
            if not isinstance(self._open, OpenReasoning):
                self._begin(OpenReasoning(self._packs_thoughts))
            assert self._open
            self._tell(self._open.add(self._thought))
        if self._text:
            if not isinstance(self._open, OpenMessage):
                self._begin(OpenMessage())
            assert isinstance(self._open, OpenMessage)
            self._tell(self._open.add(self._text, self._logprobs))
            self._logprobs = []
        self._thought = self._text = ""

    def _begin(self, item: OpenItem) -> None:
        self._end_item("completed")
        self._open = item
        # The places before MAX_ITEMS are the input's.
        self._id = item_id(item.kind, self._response_id, MAX_ITEMS + len(self.items))
        self._tell_of_item("added", item, "in_progress")
        self._tell(item.begin())

    def _end_item(self, status: str) -> None:
        if self._open:
            self._tell(self._open.end())
            self.items.append(self._tell_of_item("done", self._open, status))
            self._open = None

    def _tell_of_item(self, what: str, item: OpenItem, status: str) -> Item:
        shown = {"id": self._id, "type": item.kind, "status": status}
        shown |= item.fields(is_new=what == "added")
        event = {"type": f"response.output_item.{what}", "output_index": len(self.items)}
        self._events.append(event | {"item": shown})
        return shown

    def _tell(self, events: list[Event]) -> None:
        place = {"item_id": self._id, "output_index": len(self.items)}
        self._events += [event | place for event in events]

    def _take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events
