"""Each kind of output item while it is being written, and the events that tell of it."""

import io
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import orjson

from splitserve.core.outputs import Logprob
from splitserve.router.api.responses.custom_input import CustomInput
from splitserve.router.api.responses.items import Item, pack_thought
from splitserve.router.api.responses.tools import Callee

Event = dict[str, Any]


class OpenItem(ABC):
    kind: ClassVar[str]

    def __init__(self) -> None:
        self._written = io.StringIO()

    @property
    def written(self) -> str:
        return self._written.getvalue()

    @abstractmethod
    def fields(self, *, is_new: bool) -> Item:
        """Of the item, apart from its type, id and status."""

    def begin(self) -> list[Event]:
        return []

    @abstractmethod
    def add(self, text: str) -> list[Event]: ...

    @abstractmethod
    def end(self) -> list[Event]: ...


class _Prose(OpenItem):
    """It has one content part."""

    part_kind: ClassVar[str]

    def part(self) -> Item:
        return {"type": self.part_kind, "text": self.written}

    def begin(self) -> list[Event]:
        return [_part_event("content_part.added", part=self.part())]

    def add(self, text: str) -> list[Event]:
        self._written.write(text)
        return [_part_event(f"{self.part_kind}.delta", delta=text)]

    def end(self) -> list[Event]:
        return [
            _part_event(f"{self.part_kind}.done", text=self.written),
            _part_event("content_part.done", part=self.part()),
        ]


class OpenReasoning(_Prose):
    kind, part_kind = "reasoning", "reasoning_text"

    def __init__(self, is_packed: bool) -> None:
        super().__init__()
        self._is_packed = is_packed

    def fields(self, *, is_new: bool) -> Item:
        fields: Item = {"summary": [], "content": [] if is_new else [self.part()]}
        if self._is_packed and not is_new:
            fields["encrypted_content"] = pack_thought(self.written)
        return fields


class OpenMessage(_Prose):
    kind, part_kind = "message", "output_text"

    def __init__(self) -> None:
        super().__init__()
        self._logprobs = bytearray()  # as JSON: objects would take ten times the memory

    def fields(self, *, is_new: bool) -> Item:
        return {"role": "assistant", "content": [] if is_new else [self.part()]}

    def part(self) -> Item:
        return super().part() | {"annotations": [], "logprobs": self._all_logprobs()}

    def add(self, text: str, logprobs: Sequence[Logprob] = ()) -> list[Event]:
        entries = [_logprob(e) | {"top_logprobs": [*map(_logprob, e.top)]} for e in logprobs]
        if entries:
            self._logprobs += (b"," if self._logprobs else b"") + orjson.dumps(entries)[1:-1]
        return [event | {"logprobs": entries} for event in super().add(text)]

    def end(self) -> list[Event]:
        text_done, part_done = super().end()
        return [text_done | {"logprobs": part_done["part"]["logprobs"]}, part_done]

    def _all_logprobs(self) -> orjson.Fragment:
        return orjson.Fragment(b"[" + self._logprobs + b"]")


class OpenCall(OpenItem):
    kind = "function_call"

    def __init__(self, call_id: str, callee: Callee) -> None:
        super().__init__()
        self._names: Item = {"call_id": call_id, "name": callee.name}
        if callee.namespace:
            self._names["namespace"] = callee.namespace

    @property
    def is_whole(self) -> bool:
        try:
            orjson.loads(self.written)
        except orjson.JSONDecodeError:
            return False
        return True

    def fields(self, *, is_new: bool) -> Item:
        return self._names | {"arguments": self.written}

    def add(self, text: str) -> list[Event]:
        self._written.write(text)
        return [{"type": "response.function_call_arguments.delta", "delta": text}] if text else []

    def end(self) -> list[Event]:
        done = {"name": self._names["name"], "arguments": self.written}
        return [{"type": "response.function_call_arguments.done"} | done]


class OpenCustomCall(OpenCall):
    kind = "custom_tool_call"

    def __init__(self, call_id: str, callee: Callee) -> None:
        super().__init__(call_id, callee)
        self._reader = CustomInput()
        self._input = io.StringIO()

    def fields(self, *, is_new: bool) -> Item:
        return self._names | {"input": self._input.getvalue()}

    def add(self, text: str) -> list[Event]:
        self._written.write(text)
        return self._deltas(self._reader.push(text))

    def end(self) -> list[Event]:
        deltas = self._deltas(self._reader.flush())
        done = {"type": "response.custom_tool_call_input.done", "input": self._input.getvalue()}
        return [*deltas, done]

    def _deltas(self, text: str) -> list[Event]:
        self._input.write(text)
        return [{"type": "response.custom_tool_call_input.delta", "delta": text}] if text else []


def _part_event(name: str, **fields: object) -> Event:
    return {"type": f"response.{name}", "content_index": 0, **fields}


def _logprob(entry: Logprob) -> dict[str, Any]:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.token_bytes)}
