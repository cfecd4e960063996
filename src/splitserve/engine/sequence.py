"""A request inside the engine, and what the engine reports about it."""

import copy
import enum
import struct
from array import array
from collections.abc import Mapping
from collections.abc import Sequence as ListOf
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Unpack, cast

from splitserve.core.cache_layout import BlockRun
from splitserve.core.retention import Retention
from splitserve.core.sampling_params import SPECS, TYPES, SamplingParams
from splitserve.core.tenancy import Tenancy
from splitserve.engine.eviction import CacheEntry
from splitserve.engine.processors import (
    AllowedTokens,
    BadWords,
    CountPenalty,
    LogitBias,
    MinTokens,
    Processor,
    RepetitionPenalty,
)

FinishReason = Literal["stop", "length"]
# What the sampler gets for each draw, as names with their `struct` codes.
DRAW_FIELDS = {"seed": "q", "choice": "q"}
DRAW_FIELDS |= {name: "i" if kind is int else "f" for name, kind in TYPES.items()}
_DRAW = struct.Struct("=" + "".join(DRAW_FIELDS.values()))
# The engine is greedy unless it is told otherwise.
_DEFAULTS = {name: spec.default for name, spec in SPECS.items()} | {"temperature": 0.0}


class GenerationParams:
    """How a sequence generates. It does not change once it is made."""

    def __init__(
        self,
        *,
        max_tokens: int,
        min_tokens: int = 0,
        logit_bias: Mapping[int, float] | None = None,
        bad_words: ListOf[tuple[int, ...]] = (),
        allowed_token_mask: bytes | None = None,
        seed: int = 0,
        choice: int = 0,
        stop_token_ids: frozenset[int] = frozenset(),
        num_top_logprobs: int | None = None,
        **sampling: Unpack[SamplingParams],
    ) -> None:
        if unknown := sampling.keys() - SPECS.keys():
            raise TypeError(f"SamplingParams does not declare {', '.join(sorted(unknown))}")
        self.max_tokens = max_tokens
        self.min_tokens = min_tokens
        self.logit_bias = logit_bias
        self.bad_words = bad_words
        self.allowed_token_mask = allowed_token_mask
        self.stop_token_ids = stop_token_ids
        self.num_top_logprobs = num_top_logprobs  # score each token, and so many of the likeliest
        self.sampling = cast(SamplingParams, {**_DEFAULTS, **sampling})
        self.packed = _DRAW.pack(seed, choice, *self.sampling.values())

    def without_scores(self) -> "GenerationParams":
        params = copy.copy(self)
        params.num_top_logprobs = None
        return params

    def new_processors(self, prompt_tokens: int) -> list[Processor]:
        made: list[Processor] = []
        repetition = self.sampling["repetition_penalty"]
        if repetition != 1:
            made.append(RepetitionPenalty(repetition))
        frequency, presence = self.sampling["frequency_penalty"], self.sampling["presence_penalty"]
        if frequency or presence:
            made.append(CountPenalty(frequency, presence, prompt_tokens))
        if self.logit_bias:
            made.append(LogitBias(self.logit_bias))
        if self.bad_words:
            made.append(BadWords(self.bad_words, prompt_tokens))
        if self.allowed_token_mask:
            made.append(AllowedTokens(self.allowed_token_mask))
        if self.min_tokens and self.stop_token_ids:
            made.append(MinTokens(self.stop_token_ids, prompt_tokens + self.min_tokens))
        return made


class Score(NamedTuple):
    """A token's log-probability, and those of the likeliest tokens in its place."""

    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


class SampleFault(enum.Enum):
    """Why a sample's token means nothing."""

    BAD_LOGITS = enum.auto()  # the model's hold a NaN or +inf, or are all -inf
    ALL_BANNED = enum.auto()  # the model's are sound, and the request's edits leave no token


@dataclass(slots=True)
class PromptScoring:
    """`scores[i]` is that of `targets[i]`, the token after position `i`.

    KV holds no logits, so the prefix cache serves only positions that are already scored.
    """

    targets: list[int]
    num_top_logprobs: int
    scores: list[Score] = field(default_factory=list)

    @property
    def pending(self) -> bool:
        return len(self.scores) < len(self.targets)


class State(enum.Enum):
    NEW = enum.auto()
    WAITING = enum.auto()  # holds no block
    FILLING = enum.auto()  # its missing blocks are being written from outside
    RUNNING = enum.auto()
    PARKED = enum.auto()  # finished, and keeping its blocks for forks while the pool can spare them
    FINISHED = enum.auto()


@dataclass(slots=True)
class Recurrence:
    """The recurrent states that a sequence holds, each as its blocks."""

    live: ListOf[int]  # which every step updates
    origin: ListOf[int] | None  # a snapshot that its next step reads instead
    pending: dict[int, ListOf[int]] = field(default_factory=dict)  # snapshots under way, by depth
    recent: list[CacheEntry] = field(default_factory=list)  # its reply's, in the prefix cache


@dataclass(slots=True, weakref_slot=True, eq=False)
class Sequence:
    """Everything but `tokens`, `prompt_tokens` and `params` can be dropped and rebuilt.

    Without `params` it generates nothing: its blocks are computed for a peer, and stay
    where they are until it is cancelled.
    """

    tokens: list[int]  # the prompt, then the output
    prompt_tokens: int
    params: GenerationParams | None
    wants_fill: bool = False  # from a peer, when it is first admitted
    processors: list[Processor] = field(default_factory=list)
    scoring: PromptScoring | None = None
    parks: bool = False  # when it finishes, until it is cancelled
    parent: "Sequence | None" = None  # may hold the KV of all but this one's last token
    tenancy: Tenancy = field(default_factory=Tenancy)
    cache_salt: str = ""  # only equal salts share cached blocks
    retention: Retention = field(default_factory=Retention)
    request_priority: int = 0  # a tenant's lowest goes first
    due_ms: float = 0.0  # when it should start at the latest; of equals, the soonest goes first

    state: State = State.NEW
    arrival: int = 0  # lower is older; a forked sequence is as old as its parent
    computed: int = 0  # tokens whose KV is in the pool once the launched steps end
    is_decoding: bool = False  # it is a stream: it has a token in every step
    takes_drafts: bool = True
    is_short_prompt: bool = False  # judged once, so the end of a long prompt is not short
    awaited: int = 0  # samples launched and not yet in `tokens`
    sample_index: int = 0  # which sample of its step the last of those is
    cached_tokens: int = 0  # prompt tokens before the first that any worker computed for it
    admitted_ms: float | None = None  # when it first got blocks

    # Only the KV cache writes these.
    capacity: int = 0  # the tokens that it has room for
    next_commit: int = 0  # with so many tokens computed, it has more for the prefix cache
    blocks: "array[int]" = field(default_factory=lambda: array("i"))  # the first group's table
    windows: "list[array[int]]" = field(default_factory=list)  # the other groups' tables
    recurrence: Recurrence | None = None
    hashes: list[bytes] = field(default_factory=list)
    committed: int = 0  # leading blocks that the prefix cache has been given
    # Its windows and its state are kept at these depths, for the requests that follow.
    prompt_depth: int = 0
    branch_depth: int = 0  # where it leaves a prefix that has no snapshot there

    def usable_parent(self) -> "Sequence | None":
        """Its parent, if that holds the KV of all its tokens but the last."""
        parent, shared = self.parent, len(self.tokens) - 1
        if not parent or parent.state not in (State.RUNNING, State.PARKED) or self.scoring:
            return None
        matches = parent.computed >= shared and parent.tokens[:shared] == self.tokens[:shared]
        return parent if matches else None


@dataclass(slots=True)  # made for every token, and in half the time of a named tuple
class Token:
    sequence: Sequence
    token_id: int
    finish_reason: FinishReason | None
    score: Score | None


class Failed(NamedTuple):
    """The sequence has ended without an answer. Unless it `may_resume`, so has its request."""

    sequence: Sequence
    cause: str
    is_server_fault: bool = False  # the model or the machine went wrong, and not the request
    may_resume: bool = False  # as a new sequence, here or on another worker


class Reserved(NamedTuple):
    """Blocks that await a fill, which takes the sequence from `first_block` up to `end_block`.

    The filler is one of their users until it calls `EnginePort.release_fill`.
    """

    sequence: Sequence
    first_block: int
    end_block: int
    targets: list[list[int]]  # of each group, for the depths that it needs, in their order
    present: dict[bytes, int]  # by key: blocks that are needed, and in the pool already
    from_peer: bool  # or only from this worker's lower tiers
    hashes: list[bytes]  # from the sequence's first block, as far as a tier may supply them


class Computed(NamedTuple):
    """A sequence that is computed for a peer has reached `depth`."""

    sequence: Sequence
    depth: int
    runs: list[BlockRun]  # all that the peer may read so far


class Cached(NamedTuple):
    """Others have computed all the blocks of a sequence that is still waiting."""

    sequence: Sequence


Event = Token | Failed | Reserved | Computed | Cached
