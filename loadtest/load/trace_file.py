"""Opens a trace, finds its format from its content, and says how it was read."""

import gzip
import itertools
import json
import logging
import re
import zlib
from pathlib import Path

from splitserve.loadtest.load.recording import is_recording, read_recording
from splitserve.loadtest.load.sharegpt import is_conversation, read_conversations
from splitserve.loadtest.load.trace_cells import TraceError
from splitserve.loadtest.load.trace_layouts import TraceHints, read_requests
from splitserve.loadtest.load.trace_request import TraceRequest
from splitserve.loadtest.load.trace_tables import (
    TITLE_LINES,
    array_objects,
    line_objects,
    table_of_lines,
    table_of_objects,
)

__all__ = ["TraceHints", "TraceRequest", "read_trace"]
logger = logging.getLogger(__name__)


def read_trace(path: Path, hints: TraceHints | None = None) -> list[TraceRequest]:
    """In time order, with the first request at 0; or in the file's order, if it has no times."""
    try:
        requests, reading = _read(_text(path), hints or TraceHints())
    except TraceError as error:
        raise TraceError(f"{path}: {error}") from None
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
    return data.decode(json.detect_encoding(data), errors="replace")


def _read(text: str, hints: TraceHints) -> tuple[list[TraceRequest], str]:
    if re.match(r"\s*\[\s*[{\]]", text):
        noun, objects = "item", array_objects(text)
    else:
        lines = re.split(r"\r\n|\r|\n", text)
        if not any(line.lstrip().startswith("{") for line in lines[:TITLE_LINES]):
            return read_requests(table_of_lines(lines), hints)
        if is_recording(lines[:TITLE_LINES]):
            hints.refuse_time_unit("a recorded trace's times are always in ms")
            hints.refuse_block_size("a recorded trace states its own")
            return read_recording(lines), ""
        noun, objects = "line", line_objects(lines)
    if not (first := next(objects, None)):
        raise TraceError("it holds no request")
    objects = itertools.chain([first], objects)
    if is_conversation(first[1]):
        hints.refuse_time_unit("ShareGPT's conversations have no times")
        hints.refuse_block_size("ShareGPT's conversations have no block ids")
        return read_conversations(objects, noun)
    return read_requests(table_of_objects(objects, noun), hints)
