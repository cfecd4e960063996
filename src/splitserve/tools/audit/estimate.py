"""What an unbounded cache gives the prompts as they are, and with their fields at the end."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from splitserve.core.block_hash import extend_hashes, reusable_blocks
from splitserve.tools.audit.divergence import Place, TokenRange, Tokens, find_places, unpack


@dataclass(slots=True)
class Fault:
    spans: Place
    lost_prompts: int = 0
    lost_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Audit:
    hit_tokens: int
    moved_hit_tokens: int
    faults: list[Fault]  # the costliest first
    endings: list[Place]  # the commonest first


def audit_prompts(prompts: Sequence[Tokens], block_size: int, reply: Tokens = "") -> Audit:
    fields, endings = find_places(prompts, reply)
    moved = now = cached_tokens(prompts, block_size)
    faults: list[Fault] = []
    while len(faults) < len(fields):  # a field that gains nothing stays, and the rest go again
        faults = [Fault(spans) for spans in fields]
        moved = _move_and_attribute(prompts, faults, now, block_size)
        fields = [fault.spans for fault in faults if fault.lost_tokens]
        faults = faults if len(fields) == len(faults) else []
    if not faults or sum(moved) <= sum(now):
        faults, moved = [], now
    faults.sort(key=lambda fault: -fault.lost_tokens)
    return Audit(sum(now), sum(moved), faults, sorted(endings, key=len, reverse=True))


def cached_tokens(prompts: Iterable[Tokens], block_size: int) -> list[int]:
    """For each prompt, the tokens that the prompts before it leave in the cache."""
    cache: set[bytes] = set()
    hits = []
    for tokens in prompts:
        hashes = extend_hashes([], b"", unpack(tokens), block_size)
        held = len(cache.intersection(hashes))  # a chain, so these are the first ones
        hits.append(min(held, reusable_blocks(len(tokens), block_size)) * block_size)
        cache.update(hashes)
    return hits


def _move_and_attribute(
    prompts: Sequence[Tokens], faults: list[Fault], now: list[int], block_size: int
) -> list[int]:
    """Moves the fields to the end. Each token gained counts for the nearest field before it."""
    found: dict[int, list[tuple[TokenRange, Fault]]] = defaultdict(list)
    for fault in faults:
        for span in fault.spans:
            found[span.prompt].append((span, fault))
    rewritten = (_moved(tokens, [s for s, _ in found[i]]) for i, tokens in enumerate(prompts))
    moved = cached_tokens(rewritten, block_size)
    for prompt, own in found.items():
        reach = moved[prompt]
        removed = sum(span.end - span.start for span, _ in own)
        for span, fault in reversed(own):
            removed -= span.end - span.start
            start = max(now[prompt], (span.start - removed) // block_size * block_size)
            if reach > start:
                fault.lost_prompts += 1
                fault.lost_tokens += reach - start
                reach = start
    return moved


def _moved(tokens: Tokens, spans: list[TokenRange]) -> Tokens:
    starts = [0, *(span.end for span in spans)]
    ends = [*(span.start for span in spans), len(tokens)]
    kept = [tokens[start:end] for start, end in zip(starts, ends, strict=True)]
    return "".join(kept + [tokens[span.start : span.end] for span in spans])
