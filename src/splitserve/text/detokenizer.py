"""Turns one answer's tokens into text, holding back partial characters and stop strings."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers.decoders import ByteLevel, DecodeStream

_CONTEXT_TOKENS = 4  # SentencePiece drops the leading space of a token that it sees first


class WholeTexts(dict[int, str]):
    """Each token's text, or "" if that may depend on its neighbours or on what is skipped."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._is_byte_level = isinstance(backend.decoder, ByteLevel)

    def __missing__(self, token_id: int) -> str:
        text: str = self._backend.decode([token_id]) if self._is_byte_level else ""
        self[token_id] = text = "" if "\ufffd" in text else text
        return text


class Detokenizer:
    def __init__(
        self,
        backend: Any,
        prompt_ids: Sequence[int],
        markers: Mapping[int, str],
        skip_special_tokens: bool = True,
    ) -> None:
        """`markers` stay in the text even where special tokens are skipped."""
        self._backend = backend
        self._markers = markers
        self._skip_special = skip_special_tokens
        context = list(prompt_ids[-_CONTEXT_TOKENS:])
        # A prompt that ends inside a character would come out again with the answer.
        is_whole = not self._decode(context).endswith("\ufffd")
        self._stream = DecodeStream(
            context if is_whole else [], skip_special_tokens=self._skip_special
        )
        self._undecoded: list[int] = []

    def push(self, token_id: int) -> str:
        """The text that is now certain."""
        if token_id in self._markers:
            return self._markers[token_id]
        self._undecoded.append(token_id)
        try:
            piece: str | None = self._stream.step(self._backend, token_id)
        except Exception:  # with byte fallback, an invalid byte changes text already given out
            piece = self._decode(self._undecoded)
            self._stream = DecodeStream(skip_special_tokens=self._skip_special)
        if piece is None:
            return ""
        self._undecoded.clear()
        return piece

    def push_all(self, token_ids: list[int], whole_texts: WholeTexts) -> str:
        """The same as pushing each, and for most runs several times as fast."""
        if not (self._undecoded or self._markers):
            texts = [*map(whole_texts.__getitem__, token_ids)]
            if all(texts):
                return "".join(texts)
        return "".join(map(self.push, token_ids))

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        return self._decode(self._undecoded)

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._backend.decode(token_ids, skip_special_tokens=self._skip_special)
        return text


class StopStrings:
    """Finds the first stop string in a text that is still growing."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool) -> None:
        self.found: str | None = None
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._held = ""

    def push(self, piece: str, may_stop: bool = True, is_last: bool = False) -> str:
        """The text that is now certain. An end that may grow into a stop string is held back."""
        text = self._held + piece
        self._held = ""
        spans = [(at, at + len(stop)) for stop in self._stops if (at := text.find(stop)) >= 0]
        if spans and may_stop:
            start, end = min(spans)
            self.found = text[start:end]
            return text[: end if self._keeps_stop else start]
        if is_last:
            return text
        certain = min((start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[certain:]
        return text[:certain]


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
