"""Walks the prompts as a prefix tree, and steps over a fork where its branches meet again."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from os.path import commonprefix
from typing import NamedTuple

import numpy as np

Tokens = str  # a character for each token id: compact, and sorted, sliced and searched in C
SHARED_TOKENS = 32  # so many must follow a field: more than a chat template's closing tokens
FIELD_TOKENS = 256  # the longest field
_TRIAL_PROMPTS = 16


class TokenRange(NamedTuple):
    prompt: int
    start: int
    end: int


Place = list[TokenRange]  # one place in a template, as it lies in each prompt that has it


class _Rest(NamedTuple):
    """A prompt from `offset` on, which is its start or the end of its latest field."""

    tokens: Tokens
    prompt: int
    offset: int


def pack(ids: Iterable[int]) -> Tokens:
    return "".join(map(chr, ids))


def unpack(tokens: Tokens) -> list[int]:
    return list(map(ord, tokens))


def shared_start(first: Tokens, second: Tokens) -> Tokens:
    return commonprefix([first, second])  # noqa: RUF071


def find_places(prompts: Sequence[Tokens], reply: Tokens = "") -> tuple[list[Place], list[Place]]:
    """The varying fields, each after those that precede it, and where sharing ends for good.

    `reply` is what the chat template writes between a user's message and the answer.
    """
    fields: list[Place] = []
    last_shared: dict[int, tuple[int, int]] = {}  # by prompt: a node of the tree, and a position
    # Each group is sorted, and agrees on its first `known` tokens.
    pending = [(sorted(_Rest(tokens, i, 0) for i, tokens in enumerate(prompts)), 0)]
    node = 0
    while pending:
        group, known = pending.pop()
        node += 1
        depth = known + len(shared_start(group[0].tokens[known:], group[-1].tokens[known:]))
        if depth - known >= min(known, SHARED_TOKENS):  # not just questions that open alike
            last_shared.update((rest.prompt, (node, rest.offset + depth)) for rest in group)
        group = [rest for rest in group if len(rest.tokens) > depth]
        in_dialogue = bool(group) and reply in prompts[group[0].prompt][: group[0].offset + depth]
        for met in _meetings(group, depth, reply, in_dialogue):
            fields.append(
                [TokenRange(r.prompt, r.offset + depth, r.offset + end) for r, end in met]
            )
            rests = sorted(_Rest(r.tokens[end:], r.prompt, r.offset + end) for r, end in met)
            pending.append((rests, 0))
            taken = {rest.prompt for rest in rests}
            group = [rest for rest in group if rest.prompt not in taken]
        pending += [(branch, depth) for branch in _branches(group, depth) if len(branch) > 1]
    endings = defaultdict(list)
    for prompt, (node, position) in sorted(last_shared.items()):
        endings[node].append(TokenRange(prompt, position, len(prompts[prompt])))
    return fields, list(endings.values())


def _branches(group: list[_Rest], depth: int) -> list[list[_Rest]]:
    return [list(branch) for _, branch in groupby(group, lambda rest: rest.tokens[depth])]


def _meetings(
    group: list[_Rest], depth: int, reply: Tokens, in_dialogue: bool
) -> list[list[tuple[_Rest, int]]]:
    """Sets of prompts that part at `depth` and meet again, each with where it does."""

    def window(rest: _Rest) -> Tokens:
        ahead = rest.tokens[depth : depth + FIELD_TOKENS + SHARED_TOKENS]
        # A turn cannot move past the turns that answer it, however alike those are.
        if reply and (end := ahead.find(reply[0])) >= 0:
            return ahead[:end] if in_dialogue or ahead.startswith(reply, end) else ahead
        return ahead

    def meet(rests: list[_Rest]) -> list[list[tuple[_Rest, int]]]:
        windows = {r: w for r in rests if len(w := window(r)) >= SHARED_TOKENS}
        if len({ahead[0] for ahead in windows.values()}) < 2:
            return []
        by_run = defaultdict(list)
        for rest, at in zip(windows, _commonest_runs(list(windows.values())), strict=True):
            by_run[windows[rest][at : at + SHARED_TOKENS]].append((rest, depth + at))
        return [met for met in by_run.values() if len({r.tokens[depth] for r, _ in met}) > 1]

    # Where a few prompts leave a great many, a trial saves reading the many at every fork.
    *others, largest = sorted(_branches(group, depth), key=len) or [[]]
    if len(largest) > max(0.9 * len(group), _TRIAL_PROMPTS):
        trial = largest[:: len(largest) // _TRIAL_PROMPTS]
        if not meet(trial + [rest for branch in others for rest in branch]):
            return []
    return meet(group)


def _commonest_runs(windows: list[Tokens]) -> list[int]:
    """In each window, where the first of the SHARED_TOKENS runs that most windows have starts."""
    hashes = np.array(windows).view(np.uint32).reshape(len(windows), -1).astype(np.uint64)
    for step in (2**power for power in range(SHARED_TOKENS.bit_length() - 1)):
        left = hashes[:, :-step] * np.uint64(0x9E3779B97F4A7C15)
        hashes = (left ^ left >> np.uint64(29)) + hashes[:, step:]
    lengths = np.array([len(window) for window in windows])
    whole = np.arange(hashes.shape[1]) <= lengths[:, None] - SHARED_TOKENS  # [window, start]
    runs = np.unique(hashes[whole], return_inverse=True)[1]
    pairs = np.sort(runs * len(windows) + whole.nonzero()[0])
    once_a_window = pairs[np.diff(pairs, prepend=-1) > 0] // len(windows)
    counts = np.zeros(hashes.shape, np.int64)
    counts[whole] = np.bincount(once_a_window)[runs]
    starts: list[int] = counts.argmax(axis=1).tolist()
    return starts
