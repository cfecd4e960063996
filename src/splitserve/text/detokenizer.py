"""Turns one answer's tokens into text, holding back partial characters."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

_CONTEXT_TOKENS = 4  # SentencePiece drops the leading space of a token that it sees first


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
        self._skips = skip_special_tokens
        context = list(prompt_ids[-_CONTEXT_TOKENS:])
        # A prompt that ends inside a character would come out again with the answer.
        whole = not self._decode(context).endswith("\ufffd")
        self._stream = DecodeStream(context if whole else [], skip_special_tokens=self._skips)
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
            self._stream = DecodeStream(skip_special_tokens=self._skips)
        if piece is None:
            return ""
        self._undecoded.clear()
        return piece

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        return self._decode(self._undecoded)

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._backend.decode(token_ids, skip_special_tokens=self._skips)
        return text
