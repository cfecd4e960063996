"""Takes random paths through a grammar, to meet the parser's limits before a stream does."""

import random
import re
import time

from llguidance import LLMatcher, LLTokenizer

_WALKS = 3
_TOKENS = 48
_WALK_S = 0.1  # of the processor's time
_PUNCTUATION = '"{[:,'  # which leads on to the next choice, where a random letter would not
_LIMIT = re.compile(r"too many (items|states|expressions)|row has \d+ items", re.IGNORECASE)


class Walker:
    def __init__(self, tokenizer: LLTokenizer) -> None:
        def tokens(characters: str) -> list[int]:
            return [ids[0] for c in characters if len(ids := tokenizer.greedy_tokenize(c)) == 1]

        self._punctuation = tokens(_PUNCTUATION)
        self._characters = tokens("".join(map(chr, range(32, 127))) + "\n")

    def limit_met(self, start: LLMatcher, tokens: int = _TOKENS) -> LLMatcher | None:
        """The matcher that met one. A dead end does not count: the model may never go there."""
        rng = random.Random(0)  # so that every router comes to one verdict
        for _ in range(_WALKS):
            matcher, deadline_s = start.deep_copy(), time.thread_time() + _WALK_S
            for step in range(tokens):
                mask = int.from_bytes(matcher.compute_bitmask(), "little")
                if matcher.is_stopped() or (step > 3 and time.thread_time() > deadline_s):
                    break
                matcher.consume_token(self._pick(mask, rng))
            if _LIMIT.search(matcher.get_error()):
                return matcher
        return None

    def _pick(self, mask: int, rng: random.Random) -> int:
        for tokens in (self._punctuation if rng.random() < 0.7 else [], self._characters):
            if allowed := [token for token in tokens if mask & (1 << token)]:
                return rng.choice(allowed)
        return mask.bit_length() - 1
