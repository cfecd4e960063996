"""The content blocks of a request. Each is read apart, so that an error can name its place."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, NoReturn

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.sampling import CacheControl, Model, Schema, parse
from splitserve.router.api.anthropic.signatures import thought_in

MAX_BLOCKS = 16_384  # in one list


def refuse(place: str, problem: str) -> NoReturn:
    field = place.partition("[")[0].partition(".")[0]
    raise InvalidRequestError(f"{place}: {problem}", field)


def parse_at(place: str, model: type[Model], value: object) -> Model:
    if not isinstance(value, dict):
        refuse(place, "must be an object")
    try:
        return parse(model, value)
    except InvalidRequestError as error:
        path, _, problem = str(error).partition(": ")
        refuse(f"{place}.{path}" if error.field else place, problem)


def _as_blocks(content: object) -> object:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list | None):
        raise ValueError("must be text or a list of blocks")
    return content or []


Content = Annotated[list[Any], Field(max_length=MAX_BLOCKS), BeforeValidator(_as_blocks)]


class Block(BaseModel):
    """Clients send back what they were given, with keys of their own, which are ignored."""

    model_config = ConfigDict(extra="ignore", strict=True, frozen=True)
    cache_control: CacheControl | None = None

    def as_text(self, place: str, marks: list[CacheControl]) -> str:
        """Adds to `marks` the `cache_control` of each block inside it."""
        return ""


class Text(Block):
    text: str

    def as_text(self, place: str, marks: list[CacheControl]) -> str:
        return self.text


class Thinking(Block):
    thinking: str
    signature: str | None = None

    def as_text(self, place: str, marks: list[CacheControl]) -> str:
        return self.thinking or thought_in(self.signature or "")


class RedactedThinking(Block):
    """Only the server that wrote it can read it."""


class ToolUse(Block):
    id: str
    name: str
    input: Schema


class ToolResult(Block):
    tool_use_id: str
    content: Content = Field(default_factory=list)
    is_error: bool | None = None

    def as_text(self, place: str, marks: list[CacheControl]) -> str:
        text = _joined(f"{place}.content", self.content, _IN_RESULT, marks)
        return f"Error: {text}" if self.is_error else text


class ToolReference(Block):
    """It would load a deferred tool. Here every tool is in the prompt from the start."""

    tool_name: str

    def as_text(self, place: str, marks: list[CacheControl]) -> str:
        return self.tool_name


class _Citations(BaseModel):
    enabled: bool | None = None


class _Citable(Block):
    title: str | None = None
    citations: _Citations | None = None

    def check_citations(self, place: str) -> None:
        if self.citations and self.citations.enabled:
            refuse(f"{place}.citations", "replies have no citations; set enabled to false")


class _Source(BaseModel):
    type: str
    data: str | None = None
    content: Content = Field(default_factory=list)


class Document(_Citable):
    source: _Source
    context: str | None = None

    def as_text(self, place: str, marks: list[CacheControl]) -> str:
        self.check_citations(place)
        kind, text = self.source.type, self.source.data
        if kind == "content":
            text = _joined(f"{place}.source.content", self.source.content, _TEXT, marks)
        elif kind != "text":
            problem = f"a document from a source of the type {kind!r:.80} is not supported"
            refuse(f"{place}.source", f"{problem}; send its text")
        elif text is None:
            refuse(f"{place}.source.data", "Field required")
        return "\n".join(filter(None, (self.title, self.context, text)))


class SearchResult(_Citable):
    source: str
    content: Content

    def as_text(self, place: str, marks: list[CacheControl]) -> str:
        self.check_citations(place)
        text = _joined(f"{place}.content", self.content, _TEXT, marks)
        return "\n".join(filter(None, (self.title, self.source, text)))


Role = Literal["system", "user", "assistant"]
Kinds = Mapping[str, type[Block]]
_TEXT: Kinds = {"text": Text}
_READING: Kinds = {**_TEXT, "document": Document, "search_result": SearchResult}
_IN_RESULT: Kinds = {**_READING, "tool_reference": ToolReference}
KINDS_OF: Mapping[Role, Kinds] = {
    "system": _TEXT,
    "user": {**_READING, "tool_result": ToolResult},
    "assistant": {
        "text": Text,
        "thinking": Thinking,
        "redacted_thinking": RedactedThinking,
        "tool_use": ToolUse,
    },
}


def read_blocks(
    place: str, content: list[Any], kinds: Kinds
) -> Iterator[tuple[Block, str, list[CacheControl]]]:
    """Each block, with its text, and every `cache_control` on it or inside it."""
    for index, value in enumerate(content):
        here = f"{place}[{index}]"
        kind = value.get("type") if isinstance(value, dict) else None
        if not isinstance(kind, str):
            refuse(here, "must be an object with a type")
        if kind not in kinds:
            problem = f"a block of the type {kind!r:.80} is not supported here"
            refuse(here, f"{problem}; supported: {', '.join(kinds)}")
        block = parse_at(here, kinds[kind], value)
        marks = [block.cache_control] if block.cache_control else []
        yield block, block.as_text(here, marks), marks


def _joined(place: str, content: list[Any], kinds: Kinds, marks: list[CacheControl]) -> str:
    texts = []
    for _, text, inner_marks in read_blocks(place, content, kinds):
        texts.append(text)
        marks += inner_marks
    return "\n".join(texts)
