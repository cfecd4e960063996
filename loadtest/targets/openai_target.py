"""Streams from an OpenAI-compatible server."""

from typing import Any

import aiohttp
import orjson

from splitserve.loadtest.load.outline import PlannedRequest
from splitserve.loadtest.record import Record
from splitserve.loadtest.targets.target import (
    Clock,
    Inspector,
    RequestFailedError,
    Target,
    authorization,
    check_whole,
)


class OpenAITarget(Target):
    inspector: Inspector

    async def generate(self, request: PlannedRequest, record: Record, clock: Clock) -> str:
        path = "/v1/chat/completions" if request.is_chat else "/v1/completions"
        url = self.inspector.root + path
        headers = authorization(self.api_keys, request.tenant)
        headers["content-type"] = "application/json"
        stream = _EventReader(record)
        try:
            async with self.inspector.http.post(
                url, data=self._body(request), headers=headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    cause = _message(await response.content.read(4096))
                    raise RequestFailedError(f"HTTP {response.status}: {cause}")
                async for data in response.content.iter_any():
                    stream.feed(data, clock())
            stream.feed(b"\n", clock())
            return stream.finish(request)
        except aiohttp.ClientPayloadError:
            raise RequestFailedError("the connection broke mid-stream") from None
        except (aiohttp.ClientError, ConnectionError) as error:
            raise RequestFailedError(f"{type(error).__name__}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise RequestFailedError("the stream is not in OpenAI's format") from None

    def _body(self, request: PlannedRequest) -> bytes:
        body = {
            "model": self.info.model,
            "messages" if request.is_chat else "prompt": list(request.prompt),
            "max_tokens": request.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if request.choices > 1:  # vLLM refuses several greedy answers
            body |= {"n": request.choices, "temperature": 1}
        if request.cache_key:
            body["prompt_cache_key"] = request.cache_key
        if self.inspector.is_splitserve:
            body["return_token_ids"] = True
        return orjson.dumps(body)


class _EventReader:
    """Reads server-sent events into a record."""

    def __init__(self, record: Record) -> None:
        self._record = record
        self._partial_line = b""
        self._texts: list[str] = []
        self._finish_reasons: list[str] = []
        self._usage_tokens: int | None = None
        self._empty_finish_s: float | None = None

    def feed(self, data: bytes, now_s: float) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                if line[5:14].strip() != b"[DONE]":
                    self._event(orjson.loads(line[5:]), now_s)
            elif line.startswith(b"error:"):  # llama.cpp's older form
                raise RequestFailedError(f"mid-stream: {_message(line[6:])}")

    def finish(self, request: PlannedRequest) -> str:
        record = self._record
        tokens = self._usage_tokens
        # Servers differ in whether usage covers one answer or all of them.
        if tokens is None or request.choices > 1:
            tokens = request.output_tokens * self._finish_reasons.count("length")
        check_whole(request, self._finish_reasons, tokens)
        record.output_tokens = tokens
        uncounted = tokens // request.choices - sum(record.chunk_tokens)
        if uncounted > 0 and self._empty_finish_s is not None:
            record.chunk_s.append(self._empty_finish_s)
            record.chunk_tokens.append(1)
            uncounted -= 1
        if not record.chunk_s:
            raise RequestFailedError("the stream carried no token")
        if uncounted:  # the server does not say which chunks held several tokens, or none
            chunks, total = len(record.chunk_s), tokens // request.choices
            record.chunk_tokens = [(total + i) // chunks for i in range(chunks)]
        return "".join(self._texts)

    def _event(self, event: dict[str, Any], now_s: float) -> None:
        if event.get("error"):
            raise RequestFailedError(f"mid-stream: {_message(orjson.dumps(event))}")
        record = self._record
        for choice in event.get("choices") or ():
            if reason := choice.get("finish_reason"):
                self._finish_reasons.append(reason)
            if choice.get("index"):
                continue
            delta = choice.get("delta") or {}
            text = choice.get("text") or delta.get("content")
            if text:
                self._texts.append(text)
            token_ids = choice.get("token_ids")
            if text or token_ids or not (reason or "role" in delta):
                record.chunk_s.append(now_s)
                record.chunk_tokens.append(len(token_ids) if token_ids else 1)
            elif reason:  # a token with no text, or only the end: usage will tell
                self._empty_finish_s = now_s
        if usage := event.get("usage"):
            self._usage_tokens = _count(usage, "completion_tokens")
            record.prompt_tokens = _count(usage, "prompt_tokens")
            record.cached_tokens = _count(usage.get("prompt_tokens_details"), "cached_tokens")
            if record.cached_tokens is None:
                record.cached_tokens = _count(event.get("timings"), "cache_n")  # llama.cpp


def _count(fields: dict[str, Any] | None, name: str) -> int | None:
    return None if not fields or fields.get(name) is None else int(fields[name])


def _message(body: bytes) -> str:
    try:
        content = orjson.loads(body)
        error = content.get("error", content)
        return str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, AttributeError):
        return body.decode(errors="replace")
