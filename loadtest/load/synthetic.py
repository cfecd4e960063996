"""Seeded arrivals, and mixes of the kinds of request."""

import math
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from splitserve.core.errors import SplitserveError
from splitserve.loadtest.load.outline import Outline, Piece, TurnOutline

_BURSTY_VARIATION = 3.0  # the gaps' standard deviation over their mean; Poisson's is 1
_SYSTEM_PROMPTS_PER_TENANT = 4
MEAN_THINK_S = 1.0


@dataclass(frozen=True, slots=True)
class Kind:
    """Prompt and output lengths are means; each request's lie within half of them."""

    prompt_tokens: int
    output_tokens: int
    shared_tokens: int = 0
    turns: int = 1
    choices: int = 1
    think_s: float = MEAN_THINK_S  # between a reply and the next turn
    fan_out: int = 0  # so many agents in a row begin from one task, and send a `prompt_cache_key`


KINDS = {
    "short": Kind(32, 64),
    "long_input": Kind(1536, 16),
    "long_output": Kind(64, 512),
    "long_conversation": Kind(48, 64, turns=6),
    "structured_or_parallel": Kind(128, 64, choices=4),
    "shared_prefix": Kind(32, 64, shared_tokens=1024),
    "agent": Kind(256, 32, shared_tokens=768, turns=6, think_s=10, fan_out=3),
}


def _kind(name: str) -> Kind:
    if lengths := re.fullmatch(r"([1-9][0-9]{0,6})/([1-9][0-9]{0,6})", name):
        return Kind(int(lengths[1]), int(lengths[2]))
    if name not in KINDS:
        known = f"{', '.join(KINDS)}, or prompt and output tokens, as in 2000/300"
        raise SplitserveError(f"--workload has no kind {name!r}; use {known}")
    return KINDS[name]


def parse_mix(text: str) -> dict[str, float]:
    """`short:3,long_input` as shares that sum to 1."""
    weights: dict[str, float] = {}
    for part in text.split(","):
        name, _, weight_text = (word.strip() for word in part.partition(":"))
        _kind(name)
        try:
            weight = float(weight_text or 1)
        except ValueError:
            weight = math.nan
        if not 0 < weight < 1e9:
            raise SplitserveError(f"--workload: the weight in {part!r} must be a number above 0")
        weights[name] = weights.get(name, 0) + weight
    return {name: weights[name] / sum(weights.values()) for name in sorted(weights)}


def arrivals(rate_per_s: float, seed: int, bursty: bool = False) -> Iterator[float]:
    """Endless send times. One seed gives the same pattern at every rate, only stretched."""
    rng = random.Random(f"arrivals/{seed}")
    time_s = 0.0
    shape = _BURSTY_VARIATION**-2 if bursty else 1.0
    while True:
        time_s += rng.gammavariate(shape, 1 / shape) / rate_per_s
        yield time_s


def mixed(
    mix: Mapping[str, float],
    times_s: Iterable[float],
    seed: int,
    tenants: int,
    length_scale: float,
    first_number: int = 0,
) -> Iterator[Outline]:
    rng = random.Random(f"requests/{seed}")
    kinds = {name: _kind(name) for name in mix}

    tasks: list[tuple[int, list[Piece]]] = []  # a tenant and a prefix for each agent yet to come

    def around(tokens: int) -> int:
        return max(1, round(tokens * length_scale * rng.uniform(0.5, 1.5)))

    for number, send_s in enumerate(times_s, first_number):
        (label,) = rng.choices(list(mix), list(mix.values()))
        kind = kinds[label]
        tenant = int(rng.random() * tenants)
        pieces = [Piece(f"request/{number}", around(kind.prompt_tokens))]
        if kind.shared_tokens:
            name = f"system/{tenant}/{rng.randrange(_SYSTEM_PROMPTS_PER_TENANT)}"
            pieces.insert(0, Piece(name, round(kind.shared_tokens * length_scale)))
        if kind.fan_out:
            if not tasks:
                task = Piece(f"task/{number}", around(kind.prompt_tokens))
                tasks = [(tenant, [pieces[0], task])] * kind.fan_out
            tenant, pieces[:1] = tasks.pop()
        turns = []
        for _ in range(kind.turns - 1):
            think_s = rng.expovariate(1 / kind.think_s)
            lengths = around(kind.prompt_tokens), around(kind.output_tokens)
            turns.append(TurnOutline(think_s, *lengths))
        yield Outline(
            send_s=send_s,
            pieces=tuple(pieces),
            output_tokens=around(kind.output_tokens),
            label=label,
            tenant=tenant,
            choices=kind.choices,
            chat=bool(turns),
            next_turns=tuple(turns),
            session=f"session/{number}" if kind.fan_out else "",
        )
