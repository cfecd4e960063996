"""What placement knows of a worker and of a request, and what it answers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from splitserve.core.cache_layout import CacheLayout
from splitserve.core.costs import StepCost
from splitserve.core.holding import Holding
from splitserve.core.tenancy import Tenancy
from splitserve.router.placement.load import Account, WorkerLoad


@dataclass(slots=True, kw_only=True, eq=False)
class Worker:
    id: str
    role: str
    kv_key: bytes  # the KV compatibility key: workers can share blocks only if theirs are equal
    layout: CacheLayout
    max_model_len: int
    max_num_seqs: int
    chunk_tokens: int
    chunk_tokens_beside_decode: int
    pool: str = ""
    shapes: frozenset[str] = frozenset()  # these two say what its pool is dedicated to
    min_prompt_tokens: int = 0
    account: Account = field(default_factory=Account)
    # The rest is from its latest report.
    cost: StepCost
    pull_block_ms: float = 0.0
    reload_block_ms: Mapping[int, float] = field(default_factory=dict)  # by tier
    total_blocks: int = 0
    free_blocks: int = 0
    spare_blocks: int = 0
    used_blocks: int = 0

    @property
    def block_size(self) -> int:
        return self.layout.block_size

    @property
    def max_streams(self) -> int:
        """Each has a token in every step."""
        return min(self.max_num_seqs, self.chunk_tokens)

    def is_dedicated_to(self, features: "RequestFeatures") -> bool:
        suits_shape = not self.shapes or features.shape in self.shapes
        return bool(self.pool) and suits_shape and features.prompt_tokens >= self.min_prompt_tokens


class KnownPrefix(NamedTuple):
    """The leading blocks of a prompt that some worker has or is computing."""

    last_hash: bytes = b""
    blocks: int = 0


@dataclass(slots=True, kw_only=True)
class RequestFeatures:
    shape: str
    prompt_tokens: int  # with any output that is being resumed
    output_tokens: int  # expected of each answer
    longest_tokens: int = 0  # that it may reach
    least_tokens: int = 1  # that it is certain to give
    timeout_ms: float = math.inf
    answers: int = 1
    tenancy: Tenancy = field(default_factory=Tenancy)
    open_answers: int = 0  # of its tenant at this router, with its own
    is_new: bool = False  # nothing of its request has been placed, so it may still be refused
    passes_flood: bool = False  # another tenant floods the workers, and gives way to its chats
    prefers_handoff: bool = False
    holdings: dict[Worker, Holding] = field(default_factory=dict)
    promises: dict[Worker, int] = field(default_factory=dict)  # leading blocks under way there
    known: dict[bytes, KnownPrefix] = field(default_factory=dict)  # by KV compatibility key
    key: bytes = b""  # equal for requests that begin with the same uncached block


class RouteCandidate(NamedTuple):
    """`prefill`, or else `decode`, computes the prompt, after taking what `holder` has of it."""

    decode: Worker
    prefill: Worker | None
    holder: Worker | None
    awaited_blocks: int  # if not 0, `holder` is still computing them
    work_ms: float  # of computing the prompt
    stream: WorkerLoad  # what it adds to `decode`
    ttft_ms: float
    tpot_ms: float  # of this request, and of those beside it
    cost_ms: float  # all the time that it takes from this request and from others
    is_short_prompt: bool = False  # that prompt, on the worker that computes it
