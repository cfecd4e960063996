"""The rules of beam search, which are those of transformers without early stopping. Pure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter


@dataclass(frozen=True, slots=True)
class Beam:
    token_ids: tuple[int, ...] = ()
    logprob: float = 0.0
    # For each token, which of the beams then live it continued. Their scores are found by this.
    lineage: tuple[int, ...] = ()


@dataclass(kw_only=True)
class Beams:
    width: int
    stop_token_ids: frozenset[int]
    min_tokens: int
    max_tokens: int
    length_penalty: float
    live: Sequence[Beam] = (Beam(),)  # empty once the search has ended
    finished: Sequence[Beam] = ()  # best first

    def extend(self, options: Sequence[Iterable[tuple[int, float]]]) -> None:
        """`options[i]` are the likeliest tokens after `live[i]`, each with its log-probability."""
        length, stops = len(self.live[0].token_ids) + 1, self.stop_token_ids
        ranked = sorted(
            (
                (-(beam.logprob + logprob), index, token)
                for index, (beam, choices) in enumerate(zip(self.live, options, strict=True))
                for token, logprob in choices
                if length > self.min_tokens or token not in stops
            )
        )
        live: list[Beam] = []
        finished = list(self.finished)
        for rank, (cost, index, token) in enumerate(ranked):
            ends, parent = token in stops or length == self.max_tokens, self.live[index]
            if rank < self.width or not (ends or len(live) == self.width):
                beam = Beam((*parent.token_ids, token), -cost, (*parent.lineage, index))
                (finished if ends else live).append(beam)
        self.finished = sorted(finished, key=self._merit, reverse=True)[: self.width]
        best = max(live, key=attrgetter("logprob"), default=None)
        full = len(self.finished) == self.width
        hopeless = best and full and self._merit(best) <= self._merit(self.finished[-1])
        self.live = () if hopeless else live

    def _merit(self, beam: Beam) -> float:
        return float(beam.logprob / len(beam.token_ids) ** self.length_penalty)
