"""A request in its two forms: an `Outline` of lengths, and a `PlannedRequest` with its tokens.

A load is counted, clipped and simulated as outlines. It gets its tokens only as it is sent.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

Message = Mapping[str, str]
Prompt = Sequence[int] | Sequence[Message]
# Printable ASCII in the common vocabularies, and never a special token.
_TOKEN_IDS = bytes(35 + byte % 59 for byte in range(256))
_WORDS = (  # one token each in the common vocabularies
    *("time", "year", "way", "day", "man", "world", "life", "hand", "part", "child", "eye"),
    *("place", "work", "week", "case", "point", "home", "water", "room", "area", "money"),
    *("story", "fact", "month", "book", "job", "word", "side", "kind", "head", "house", "game"),
)
_TEMPLATE_TOKENS_PER_TURN = 40  # only the server knows its chat template; this leaves room


@dataclass(frozen=True, slots=True)
class Turn:
    """The user's next message, sent `think_s` after the reply before it has ended."""

    think_s: float
    text: str
    output_tokens: int


@dataclass(frozen=True, slots=True)
class PlannedRequest:
    send_s: float  # from the start of the run; fixed concurrency ignores it
    prompt: Prompt
    output_tokens: int
    tenant: int = 0
    label: str = "request"
    choices: int = 1
    next_turns: tuple[Turn, ...] = ()  # only after a prompt of messages
    clipped: bool = False  # shortened to fit the server's context
    cache_key: str = ""  # the `prompt_cache_key` of all its turns

    @property
    def is_chat(self) -> bool:
        return bool(self.prompt) and isinstance(self.prompt[0], Mapping)


@dataclass(frozen=True, slots=True)
class Piece:
    """A stretch of a prompt. Pieces with one name begin with the same tokens."""

    name: str
    tokens: int


@dataclass(frozen=True, slots=True)
class TurnOutline:
    think_s: float
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Outline:
    send_s: float
    pieces: tuple[Piece, ...]
    output_tokens: int
    label: str
    tenant: int = 0
    choices: int = 1
    chat: bool = False
    next_turns: tuple[TurnOutline, ...] = ()
    clipped: bool = False
    session: str = ""  # if it has one, it tells the server that it will come back

    @property
    def prompt_tokens(self) -> int:
        return sum(piece.tokens for piece in self.pieces)

    @property
    def context_tokens(self) -> int:
        later = sum(turn.prompt_tokens + turn.output_tokens for turn in self.next_turns)
        template = _TEMPLATE_TOKENS_PER_TURN * (1 + len(self.next_turns)) if self.chat else 0
        return self.prompt_tokens + self.output_tokens + later + template

    def clip(self, context_tokens: int) -> "Outline":
        """Cuts from the end, so that shared prefixes stay shared."""
        if self.context_tokens <= context_tokens:
            return self
        if self.next_turns:
            return replace(self, next_turns=self.next_turns[:-1], clipped=True).clip(context_tokens)
        room = max(2, context_tokens - (_TEMPLATE_TOKENS_PER_TURN if self.chat else 0))
        output_tokens = min(self.output_tokens, max(room - self.prompt_tokens, room // 2))
        left = room - output_tokens
        pieces = []
        for piece in self.pieces:
            if left > 0:
                pieces.append(Piece(piece.name, min(piece.tokens, left)))
            left -= piece.tokens
        return replace(self, pieces=tuple(pieces), output_tokens=output_tokens, clipped=True)

    def fill(self, salt: str) -> PlannedRequest:
        """The salt decides the tokens, so runs with different salts share no prefix."""
        noise = b"".join(_noise(f"{salt}/{piece.name}", piece.tokens) for piece in self.pieces)
        turns = tuple(
            Turn(t.think_s, _text(_noise(f"{noise.hex()}/{i}", t.prompt_tokens)), t.output_tokens)
            for i, t in enumerate(self.next_turns)
        )
        return PlannedRequest(
            self.send_s,
            [{"role": "user", "content": _text(noise)}] if self.chat else _token_ids(noise),
            self.output_tokens,
            self.tenant,
            self.label,
            self.choices,
            turns,
            self.clipped,
            self.session and f"{salt}/{self.session}",
        )


def token_ids(name: str, tokens: int) -> list[int]:
    """A prompt that every model accepts. One name always gives the same tokens."""
    return _token_ids(_noise(name, tokens))


def text(name: str, words: int) -> str:
    return _text(_noise(name, words))


def _noise(name: str, length: int) -> bytes:
    return hashlib.shake_128(name.encode()).digest(length)


def _token_ids(noise: bytes) -> list[int]:
    return list(noise.translate(_TOKEN_IDS))


def _text(noise: bytes) -> str:
    return " ".join(_WORDS[byte % len(_WORDS)] for byte in noise)
