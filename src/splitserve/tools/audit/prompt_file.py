"""Reads a file of requests, one a line, and tokenises each as the router does."""

import asyncio
import sys
from collections.abc import Iterator
from pathlib import Path

import orjson

from splitserve.core.errors import InvalidRequestError, SplitserveError
from splitserve.router.admission.prompts import ModelLimits, Prompt, tokenize
from splitserve.router.api.openai.requests import take_prompts
from splitserve.text.tokenizer import Tokenizer
from splitserve.tools.audit.divergence import Tokens, pack

Numbered = tuple[int, Prompt]  # with its line
_BATCH_PROMPTS = 64


def read_prompts(path: Path) -> list[Numbered]:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise SplitserveError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise _error(number, "not valid utf-8; save the file as UTF-8") from None
    if prompts := list(_numbered(text)):
        return prompts
    raise SplitserveError(f"{path} holds no prompt")


async def tokenize_all(
    prompts: list[Numbered], tokenizer: Tokenizer, vocab_size: int
) -> list[Tokens]:
    limits = ModelLimits(
        vocab_size=vocab_size, max_model_len=sys.maxsize, long_input_tokens=sys.maxsize
    )
    packed = []
    for first in range(0, len(prompts), _BATCH_PROMPTS):
        batch = prompts[first : first + _BATCH_PROMPTS]
        calls = [tokenize(prompt, tokenizer, limits) for _, prompt in batch]
        results = await asyncio.gather(*calls, return_exceptions=True)
        for (number, _), result in zip(batch, results, strict=True):
            if isinstance(result, BaseException):
                raise _error(number, result) if isinstance(result, SplitserveError) else result
            if not result.ids:
                raise _error(number, "the prompt is empty")
            packed.append(pack(result.ids))
    return packed


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _numbered(text: str) -> Iterator[Numbered]:
    for number, line in enumerate(text.split("\n"), 1):
        line = line.lstrip("\ufeff")  # joined files have a BOM each
        if not line.strip():
            continue
        try:
            yield from ((number, prompt) for prompt in _prompts(orjson.loads(line)))
        except orjson.JSONDecodeError as error:
            cause = f"not one whole JSON value ({error.msg}, at column {error.colno})"
            raise _error(number, cause) from None
        except InvalidRequestError as error:
            raise _error(number, error) from None


def _prompts(value: object) -> list[Prompt]:
    if isinstance(value, str):
        return [value]
    if isinstance(value, dict) and isinstance(body := value.get("body", value), dict):
        given = {name: item for name, item in body.items() if item is not None}
        if "prompt" in given and "messages" in given:
            raise InvalidRequestError("it has both prompt and messages; keep one")
        if "prompt" in given or "messages" in given:
            return take_prompts(given, chat="messages" in given)
    raise InvalidRequestError(
        "expected a JSON string, or an object with prompt or messages, or with those in its body"
    )


def _error(number: int, cause: object) -> SplitserveError:
    return SplitserveError(f"line {number}: {printable(str(cause))}")
