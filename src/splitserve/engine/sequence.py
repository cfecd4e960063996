"""A request inside the engine, and what the engine reports about it."""

import enum
import struct
from array import array
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationParams:
    max_tokens: int
    min_tokens: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    choice: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    packed: bytes = field(init=False, repr=False)  # as three int64s and two float32s

    def __post_init__(self) -> None:
        draw = (self.seed, self.choice, self.top_k, self.temperature, self.top_p)
        object.__setattr__(self, "packed", struct.pack("qqqff", *draw))


class State(enum.Enum):
    WAITING = enum.auto()  # holds no block
    FILLING = enum.auto()  # its missing blocks are being written from outside
    RUNNING = enum.auto()
    FINISHED = enum.auto()


@dataclass(slots=True, eq=False)
class Sequence:
    """Everything but `tokens`, `prompt_tokens` and `params` can be dropped and rebuilt.

    Without `params` it generates nothing: its blocks are computed for a peer, and stay
    where they are until it is cancelled.
    """

    tokens: list[int]  # the prompt, then the output
    prompt_tokens: int
    params: GenerationParams | None
    wants_fill: bool = False

    state: State = State.WAITING
    arrival: int = 0  # lower is older
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    hashes: list[bytes] = field(default_factory=list)
    computed: int = 0  # tokens whose KV is in the pool once the launched steps end
    committed: int = 0  # leading blocks that the prefix cache has been given
    awaited: int = 0  # samples launched and not yet in `tokens`
    sample_index: int = 0  # which sample of its step the last of those is
    cached_tokens: int | None = None  # prompt tokens that no worker has computed for it
    admitted_ms: float | None = None  # when it first got blocks


@dataclass(slots=True)  # made for every token, and in half the time of a named tuple
class Token:
    sequence: Sequence
    token_id: int
    finish_reason: FinishReason | None


class Reserved(NamedTuple):
    """`blocks` are the sequence's from `first_block` on, and await a fill.

    The filler is one of their users until it calls `Scheduler.release_fill`.
    """

    sequence: Sequence
    first_block: int
    blocks: list[int]


class Computed(NamedTuple):
    """The leading blocks of a sequence computed for a peer, as far as they are complete."""

    sequence: Sequence
    blocks: list[int]


Event = Token | Reserved | Computed
