"""The load test's agents on a cluster whose pools hold half of their sessions."""

import itertools
import math
from dataclasses import replace

from benchmarks.cpu.servers import SPLIT, splitserve
from benchmarks.table import print_table
from splitserve.config import Config
from splitserve.core.errors import SplitserveError
from splitserve.core.requests.chat import Chat
from splitserve.core.requests.sampling import parse
from splitserve.loadtest.driver import LATER_TURN, drive
from splitserve.loadtest.load.outline import Outline, Piece
from splitserve.loadtest.load.synthetic import arrivals, mixed
from splitserve.loadtest.summary import summarize
from splitserve.loadtest.targets.connect import open_target
from splitserve.models.checkpoint import fetch_description
from splitserve.text.tokenizer import Tokenizer
from splitserve.tools.planner.requests import requests_of

_BLOCK = Config().block_size
_SESSIONS, _SESSIONS_PER_S = 12, 0.25
_LENGTH_SCALE, _PAUSE_SCALE = 0.25, 3  # for a CPU, which computes a prompt slowly
_DOCUMENT, _DOCUMENTS_PER_S = "1024/4", 0.2


async def compare_eviction(model: str, block_bytes: int) -> None:
    tokenizer = Tokenizer(fetch_description(model, None))
    sessions = _sessions()
    total_blocks, ideal_tokens = _without_eviction([_with_template(s, tokenizer) for s in sessions])
    pool_blocks = total_blocks // 4  # of each of the two workers
    tier_gib = total_blocks * block_bytes / 2**30  # of each worker
    print(f"The sessions have {total_blocks} blocks, and each pool {pool_blocks}.")
    rows = []
    for traffic, policy, has_tier in (
        ("agents", "lru", False),
        ("agents", "lru", True),
        ("agents", "cost", True),
        ("agents and documents", "lru", True),
        ("agents and documents", "cost", True),
    ):
        outlines = sessions + (_documents(sessions) if "documents" in traffic else [])
        flags = ["--kv-blocks", str(pool_blocks), "--kv-eviction-policy", policy, *SPLIT]
        flags += ["--kv-offloading-size", str(tier_gib if has_tier else 0)]
        async with (
            splitserve("up", "--model", model, "--device", "cpu", *flags) as cluster,
            open_target(cluster.url) as target,
        ):
            records = await drive(target, [outline.fill("agents") for outline in outlines])
        if failed := next((record.error for record in records if record.error), None):
            raise SplitserveError(f"a request failed: {failed}")
        turns = [record for record in records if record.label.startswith("agent")]
        hit_tokens = sum(record.cached_tokens or 0 for record in turns)
        later = summarize([record for record in turns if record.label.endswith(LATER_TURN)])
        cache = ("LRU" if policy == "lru" else "retention") + (", host tier" if has_tier else "")
        ttfts = [
            f"{ms:,.0f}" for rank in ("p50", "p90") if (ms := later.latency_ms("ttft_ms", rank))
        ]
        rows.append([traffic, cache, f"{hit_tokens / ideal_tokens:.0%}", *ttfts])
    header = ["traffic", "cache", "of the ideal hits", "later turns: P50 TTFT, ms", "P90 TTFT, ms"]
    print_table("Agents", header, rows)


def _sessions() -> list[Outline]:
    times_s = itertools.islice(arrivals(_SESSIONS_PER_S, 0), _SESSIONS)
    sessions = []
    for outline in mixed({"agent": 1}, times_s, 0, 1, _LENGTH_SCALE):
        turns = (replace(turn, think_s=turn.think_s * _PAUSE_SCALE) for turn in outline.next_turns)
        sessions.append(replace(outline, next_turns=tuple(turns)))
    return sessions


def _documents(sessions: list[Outline]) -> list[Outline]:
    """Prompts that never come again, for as long as any session lasts."""
    end_s = max(each.send_s + math.fsum(t.think_s for t in each.next_turns) for each in sessions)
    times_s = itertools.takewhile(lambda time_s: time_s < end_s, arrivals(_DOCUMENTS_PER_S, 1))
    return list(mixed({_DOCUMENT: 1}, times_s, 1, 1, _LENGTH_SCALE, first_number=_SESSIONS))


def _with_template(session: Outline, tokenizer: Tokenizer) -> Outline:
    """With the tokens that the chat template adds to the first turn, and to each later one."""

    def length(*roles: str) -> int:
        chat = parse(Chat, {"messages": [{"role": role, "content": ""} for role in roles]})
        return len(tokenizer.encode(tokenizer.template.render(chat)[0], False))

    first = length("user")
    more = length("user", "assistant", "user") - first
    turns = (replace(turn, prompt_tokens=turn.prompt_tokens + more) for turn in session.next_turns)
    pieces = Piece("template", first), *session.pieces
    return replace(session, pieces=pieces, next_turns=tuple(turns))


def _without_eviction(sessions: list[Outline]) -> tuple[int, int]:
    """The blocks that an unbounded cache would end with, and the tokens that it would serve."""
    seen: set[bytes] = set()
    hit_blocks = 0
    for request in requests_of(sessions, _BLOCK):
        for _, prompt_tokens, output_tokens in request.turns:
            hit_blocks += len(seen.intersection(request.chain[: (prompt_tokens - 1) // _BLOCK]))
            seen.update(request.chain[: (prompt_tokens + output_tokens - 1) // _BLOCK])
    return len(seen), hit_blocks * _BLOCK
