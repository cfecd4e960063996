"""Turns one answer's tokens into text, holding back partial characters and stop strings."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

_CONTEXT_TOKENS = 4  # SentencePiece drops the leading space of a token that it sees first


class Detokenizer:
    def __init__(
        self,
        backend: Any,
        prompt_ids: Sequence[int],
        stops: Sequence[str],
        markers: Mapping[int, str],
    ) -> None:
        """Special tokens are left out of the text, but for `markers`."""
        self.stopped = False
        self._backend = backend
        self._stops = stops
        self._markers = markers
        context = list(prompt_ids[-_CONTEXT_TOKENS:])
        # A prompt that ends inside a character would come out again with the answer.
        whole = not backend.decode(context).endswith("\ufffd")
        self._stream = DecodeStream(context if whole else [], skip_special_tokens=True)
        self._undecoded: list[int] = []
        self._held = ""

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """The text that is now certain. Sets `stopped` if a stop string has appeared."""
        if token_id in self._markers:
            return self._release(self._markers[token_id], may_stop)
        self._undecoded.append(token_id)
        try:
            piece = self._stream.step(self._backend, token_id)
        except Exception:  # with byte fallback, an invalid byte changes text already given out
            piece = self._backend.decode(self._undecoded)
            self._stream = DecodeStream(skip_special_tokens=True)
        if piece is None:
            return ""
        self._undecoded.clear()
        return self._release(piece, may_stop)

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        if self.stopped:
            return ""
        rest = self._release(self._backend.decode(self._undecoded), may_stop=True)
        return rest + self._held

    def _release(self, piece: str, may_stop: bool) -> str:
        if not self._stops:
            return piece
        text = self._held + piece
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0] if may_stop else []
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        certain = min(start_of_partial(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
