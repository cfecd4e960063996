"""Opens a trace, finds its format and its columns from its content, and says how it was read."""

import csv
import functools
import gzip
import itertools
import json
import logging
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from splitserve.loadtest.load.recording import is_recording, read_recording
from splitserve.loadtest.load.sharegpt import is_conversation, read_conversations
from splitserve.loadtest.load.trace import TraceError, TraceHints, TraceRequest
from splitserve.loadtest.load.trace_cells import Column
from splitserve.loadtest.load.trace_layouts import LAYOUTS, Layout, TraceTable, read_requests

logger = logging.getLogger(__name__)
_TITLE_LINES = 20
_DELIMITERS = ",;\t|"
_KNOWN = (
    "ContextTokens and GeneratedTokens (Azure), Request tokens and Response tokens (BurstGPT), "
    "num_prefill_tokens and num_decode_tokens (Vidur), input_length and output_length (Mooncake)"
)

_Numbered = tuple[int, dict[str, Any]]  # a line's or an item's number, and its fields by `_key`


def read_trace(path: Path, hints: TraceHints | None = None) -> list[TraceRequest]:
    """The requests in time order, the first at 0. Those without times keep the file's order."""
    try:
        requests, reading = _read(_text(path), hints or TraceHints())
    except TraceError as error:
        raise TraceError(f"{path}: {error}") from None
    except UnicodeDecodeError:
        raise TraceError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise TraceError(f"{path} is a damaged or unfinished gzip file: {error}") from None
    except OSError as error:
        raise TraceError(f"cannot read the trace {path}: {error.strerror}") from None
    if reading:
        logger.info("read the trace as %s", reading)
    return requests


def _text(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = gzip.decompress(data)
    if data.startswith(b"version https://git-lfs"):
        raise TraceError("it is a Git LFS pointer, not the trace; fetch that with `git lfs pull`")
    return data.decode("utf-8-sig")


def _read(text: str, hints: TraceHints) -> tuple[list[TraceRequest], str]:
    if re.match(r"\s*\[\s*[{\]]", text):
        noun = "item"
        objects = _array_objects(text)
    else:
        lines = re.split(r"\r\n|\r|\n", text)
        if not any(line.lstrip().startswith("{") for line in lines[:_TITLE_LINES]):
            return read_requests(_table_of_lines(lines), hints)
        if is_recording(lines[:_TITLE_LINES]):
            hints.refuse_time_unit("a recorded trace's times are always in ms")
            hints.refuse_block_size("a recorded trace states its own")
            return read_recording(lines), ""
        noun = "line"
        objects = _line_objects(lines)
    if not (first := next(objects, None)):
        raise TraceError("it holds no request")
    objects = itertools.chain([first], objects)
    if is_conversation(first[1]):
        hints.refuse_time_unit("ShareGPT's conversations have no times")
        hints.refuse_block_size("ShareGPT's conversations have no block ids")
        return read_conversations(objects, noun)
    return read_requests(_table_of_objects(objects, noun), hints)


def _array_objects(text: str) -> Iterator[_Numbered]:
    try:
        items = _parse(text)
    except (ValueError, RecursionError) as error:
        raise TraceError(f"it is not one whole JSON array: {error}") from None
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict):
            raise TraceError(f"item {number} is not a JSON object")
        yield number, {_key(name): value for name, value in item.items()}


def _line_objects(lines: Sequence[str]) -> Iterator[_Numbered]:
    has_begun = False
    for number, line in enumerate(lines, 1):
        has_begun = has_begun or "{" in line or "}" in line  # titles may come first
        if has_begun and line.strip():
            try:
                fields = {_key(name): value for name, value in _parse(line).items()}
            except (ValueError, AttributeError, RecursionError):
                raise TraceError(f"line {number} is not one whole JSON object") from None
            yield number, fields


def _table_of_objects(objects: Iterable[_Numbered], noun: str) -> TraceTable:
    numbers: list[int] = []
    layout = None
    texts: dict[str, list[str]] = {}
    for number, fields in objects:
        layout = layout or _layout_of(fields)
        if not layout:
            raise TraceError(f"{noun} {number} has none of {_KNOWN}, or conversations (ShareGPT)")
        for name in layout.columns:
            value = fields.get(_key(name))
            if value is None and name in (layout.prompt, layout.output):
                raise TraceError(f"{noun} {number} has no {name}")
            texts.setdefault(name, []).append("" if value is None else str(value).strip())
        numbers.append(number)
    assert layout
    columns = {name: Column(name, own, numbers, noun) for name, own in texts.items()}
    return TraceTable(layout, columns)


def _table_of_lines(lines: Sequence[str]) -> TraceTable:
    header_line, delimiter, header, layout = _find_header(lines)
    places = {name: header.index(_key(name)) for name in layout.columns if _key(name) in header}
    numbers: list[int] = []
    texts = {name: list[str]() for name in places}
    last, prompt = max(places.values()), places[layout.prompt]
    for number, line in enumerate(lines[header_line:], header_line + 1):
        if not any(cells := _split(line, delimiter)):
            continue
        if len(cells) <= last or any(cells[len(header) :]):
            raise TraceError(f"line {number} has {len(cells)} cells; the header has {len(header)}")
        if cells[prompt].isdigit() or list(map(_key, cells)) != header:  # joined files repeat it
            numbers.append(number)
            for name, place in places.items():
                texts[name].append(cells[place])
    if not numbers:
        raise TraceError("it holds no request")
    return TraceTable(layout, {name: Column(name, own, numbers) for name, own in texts.items()})


def _find_header(lines: Sequence[str]) -> tuple[int, str, list[str], Layout]:
    for number, line in enumerate(lines[:_TITLE_LINES], 1):
        for delimiter in _DELIMITERS:
            header = list(map(_key, _split(line, delimiter)))
            if layout := _layout_of(header):
                if any(header.count(_key(name)) > 1 for name in layout.columns):
                    raise TraceError(f"line {number} names a column twice")
                return number, delimiter, header, layout
    raise TraceError(f"none of lines 1 to {_TITLE_LINES} is JSON, or a header with {_KNOWN}")


def _layout_of(keys: Collection[str]) -> Layout | None:
    for layout in LAYOUTS:
        if all(_key(name) in keys for name in (layout.prompt, layout.output, *layout.chat_ids)):
            return layout
    return None


def _parse(text: str) -> Any:
    # Written with all their digits, so that 1.234 is never taken for thousands.
    return json.loads(text, parse_float=lambda digits: f"{float(digits):.6f}")


def _split(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        cells = [line]
    return [cell.strip() for cell in cells]


@functools.lru_cache(maxsize=256)
def _key(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
