"""A load as the simulator takes it: lengths, and the identities of blocks in place of tokens."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from splitserve.loadtest.load.outline import Outline, Piece

_FEW_BLOCKS = 300_000  # a load with no more keeps the real block size
_BLOCKS_PER_PROMPT, _MAX_BLOCK_TOKENS = 24, 256


class SimulatedTurn(NamedTuple):
    think_s: float  # after the turn before it
    prompt_tokens: int
    output_tokens: int


class SimulatedRequest(NamedTuple):
    send_s: float
    label: str
    choices: int
    turns: list[SimulatedTurn]  # each prompt begins with the one before it and its answer
    chain: list[bytes]  # of its blocks, as far as the start of the last answer


def coarse_block_tokens(outlines: Sequence[Outline], block_size: int) -> int:
    """Larger blocks are fewer to keep track of. A middling prompt still has some dozens."""
    prompts = [outline.prompt_tokens for outline in outlines]
    most = min(statistics.median(prompts) / _BLOCKS_PER_PROMPT, _MAX_BLOCK_TOKENS)
    while 2 * block_size <= most and sum(prompts) > _FEW_BLOCKS * block_size:
        block_size *= 2
    return block_size


def requests_of(outlines: Iterable[Outline], block_size: int) -> list[SimulatedRequest]:
    paths: dict[tuple[int, int, str], int] = {}  # numbers each sequence of pieces that is seen
    requests = []
    for number, outline in enumerate(outlines):
        turns = [SimulatedTurn(0, outline.prompt_tokens, outline.output_tokens)]
        for turn in outline.next_turns:
            past = turns[-1].prompt_tokens + turns[-1].output_tokens
            turns.append(SimulatedTurn(turn.think_s, past + turn.prompt_tokens, turn.output_tokens))
        own_tokens = turns[-1].prompt_tokens - outline.prompt_tokens + block_size
        chain, path, start = list[bytes](), 0, 0
        for piece in (*outline.pieces, Piece(f"answer/{number}", own_tokens)):
            path = paths.setdefault((path, start, piece.name), len(paths) + 1)
            start += piece.tokens
            chain += [(path << 32 | d).to_bytes(8) for d in range(len(chain), start // block_size)]
        requests.append(
            SimulatedRequest(outline.send_s, outline.label, outline.choices, turns, chain)
        )
    return requests
