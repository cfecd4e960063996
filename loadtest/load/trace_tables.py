"""Finds the columns of a published layout, in a delimited table or in JSON objects."""

import csv
import functools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from splitserve.loadtest.load.trace_cells import Column, TraceError
from splitserve.loadtest.load.trace_layouts import LAYOUTS, Layout, TraceTable

TITLE_LINES = 20
_DELIMITERS = ",;\t|"
_KNOWN = (
    "ContextTokens and GeneratedTokens (Azure), Request tokens and Response tokens (BurstGPT), "
    "num_prefill_tokens and num_decode_tokens (Vidur), input_length and output_length (Mooncake)"
)

Numbered = tuple[int, dict[str, Any]]  # a line's or an item's number, and its fields by `_key`


def array_objects(text: str) -> Iterator[Numbered]:
    try:
        items = _parse(text)
    except (ValueError, RecursionError) as error:
        raise TraceError(f"it is not one whole JSON array: {error}") from None
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict):
            raise TraceError(f"item {number} is not a JSON object")
        yield number, {_key(name): value for name, value in item.items()}


def line_objects(lines: Sequence[str]) -> Iterator[Numbered]:
    has_begun = False
    for number, line in enumerate(lines, 1):
        has_begun = has_begun or "{" in line or "}" in line  # titles may come first
        if has_begun and line.strip():
            try:
                fields = {_key(name): value for name, value in _parse(line).items()}
            except (ValueError, AttributeError, RecursionError):
                raise TraceError(f"line {number} is not one whole JSON object") from None
            yield number, fields


def table_of_objects(objects: Iterable[Numbered], noun: str) -> TraceTable:
    numbers: list[int] = []
    layout, texts = None, dict[str, list[str]]()
    for number, fields in objects:
        if not (layout := layout or _layout_of(fields)):
            raise TraceError(f"{noun} {number} has none of {_KNOWN}, or conversations (ShareGPT)")
        for name in layout.columns:
            value = fields.get(_key(name))
            if value is None and name in (layout.prompt, layout.output):
                raise TraceError(f"{noun} {number} has no {name}")
            texts.setdefault(name, []).append("" if value is None else str(value).strip())
        numbers.append(number)
    assert layout
    return TraceTable(
        layout, {name: Column(name, own, numbers, noun) for name, own in texts.items()}
    )


def table_of_lines(lines: Sequence[str]) -> TraceTable:
    header_line, delimiter, header, layout = _find_header(lines)
    places = {name: header.index(_key(name)) for name in layout.columns if _key(name) in header}
    numbers, texts = list[int](), {name: list[str]() for name in places}
    last, prompt = max(places.values()), places[layout.prompt]
    for number, line in enumerate(lines[header_line:], header_line + 1):
        if not any(cells := _split(line, delimiter)):
            continue
        if len(cells) <= last or any(cells[len(header) :]):
            raise TraceError(f"line {number} has {len(cells)} cells; the header has {len(header)}")
        if cells[prompt].isdigit() or list(map(_key, cells)) != header:  # as in joined files
            numbers.append(number)
            for name, place in places.items():
                texts[name].append(cells[place])
    if not numbers:
        raise TraceError("it holds no request")
    return TraceTable(layout, {name: Column(name, own, numbers) for name, own in texts.items()})


def _find_header(lines: Sequence[str]) -> tuple[int, str, list[str], Layout]:
    for number, line in enumerate(lines[:TITLE_LINES], 1):
        for delimiter in _DELIMITERS:
            header = list(map(_key, _split(line, delimiter)))
            if layout := _layout_of(header):
                if any(header.count(_key(name)) > 1 for name in layout.columns):
                    raise TraceError(f"line {number} names a column twice")
                return number, delimiter, header, layout
    raise TraceError(f"none of lines 1 to {TITLE_LINES} is JSON, or a header with {_KNOWN}")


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
