"""Plants facts in contexts made of the operator's text, and asks for each of them."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from splitserve.core.errors import SplitserveError
from splitserve.core.requests.chat import Chat
from splitserve.router.admission.prompts import Prompt
from splitserve.text.tokenizer import Tokenizer

DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)  # a context has a fact at each, so its prefill serves them all
ANSWER_TOKENS = 8  # a code's five digits, and what may stand before them
_THINGS = ("violin", "walrus", "glacier", "lantern", "cactus", "comet", "saddle", "harbour")
_OPENING = "Remember the codes below.\n\n"
_FACT = "\n\nThe {thing} code is {code}.\n\n"
# No chat template: base models have none, and a reasoning model would think before it answers.
_QUESTION = "\n\nWhat is the {thing} code? The {thing} code is"
_LEAST_TEXT_TOKENS, _USUAL_LEAST_TOKENS, _WORD_TOKENS = 32, 256, 16


class RetrievalTrial(NamedTuple):
    length: int  # its prompt has at most so many tokens, and within a few of them
    depth: float
    prompt: list[int]
    code: str


class Haystack:
    def __init__(self, prompts: Iterable[Prompt], tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        texts = dict.fromkeys(text for prompt in prompts for text in self._texts(prompt))
        self._pieces = [self._encode(f"{text}\n\n") for text in texts]
        self._opening = tokenizer.encode(_OPENING, add_special_tokens=True)
        self._question_tokens = max(len(self._question(thing)) for thing in _THINGS)
        fact_tokens = max(len(self._fact(thing, "97531")) for thing in _THINGS)
        self._shortest = len(self._opening) + len(DEPTHS) * fact_tokens + self._question_tokens
        self._shortest += _LEAST_TEXT_TOKENS

    def lengths(self, natural: Iterable[int], asked: Sequence[int], limit: int) -> list[int]:
        """The prompts' lengths, moved to where a context is possible, and those asked for."""
        longest = limit - ANSWER_TOKENS
        if longest < self._shortest:
            raise SplitserveError(
                f"retrieval needs {self._shortest + ANSWER_TOKENS:,} tokens; max_model_len is "
                f"{limit:,}: raise it, or set --retrieval-contexts 0"
            )
        for length in asked:
            if not self._shortest <= length <= limit:
                raise SplitserveError(
                    f"--retrieval-length is {length:,}; it can be from {self._shortest:,} "
                    f"to max_model_len, which is {limit:,}"
                )
        raised = (max(length, self._shortest, _USUAL_LEAST_TOKENS) for length in natural)
        return sorted({min(length, longest) for length in (*raised, *asked)})

    def trials(self, length: int, contexts: int, seed: int) -> Iterator[RetrievalTrial]:
        for number in range(contexts):
            rng = random.Random(f"{seed} {length} {number}")
            things = rng.sample(_THINGS, len(DEPTHS))
            codes = [str(code) for code in rng.sample(range(10_000, 100_000), len(DEPTHS))]
            facts = list(map(self._fact, things, codes))
            room = length - len(self._opening) - sum(map(len, facts)) - self._question_tokens
            pieces = itertools.cycle(rng.sample(self._pieces, len(self._pieces)))
            context = list(itertools.islice(itertools.chain.from_iterable(pieces), room))
            for depth, fact in zip(DEPTHS[::-1], facts[::-1], strict=True):
                place = self._between_words(context, int(depth * room))
                context[place:place] = fact
            for depth, thing, code in zip(DEPTHS, things, codes, strict=True):
                yield RetrievalTrial(
                    length, depth, self._opening + context + self._question(thing), code
                )

    def _texts(self, prompt: Prompt) -> list[str]:
        if isinstance(prompt, Chat):
            return [message.content for message in prompt.messages]
        return [prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt.ids)]

    def _between_words(self, tokens: list[int], place: int) -> int:
        earlier = range(place, max(place - _WORD_TOKENS, 0), -1)
        return next(
            (i for i in earlier if self._tokenizer.spell(tokens[i])[1][:1].isspace()), place
        )

    def _fact(self, thing: str, code: str) -> list[int]:
        return self._encode(_FACT.format(thing=thing, code=code))

    def _question(self, thing: str) -> list[int]:
        return self._encode(_QUESTION.format(thing=thing))

    def _encode(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return [token for token in ids if token not in self._tokenizer.special_ids]
