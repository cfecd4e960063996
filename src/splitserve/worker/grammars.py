"""Holds a sequence to a grammar: compiled off the step loop, and cached."""

import asyncio
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from splitserve.engine.processors import ProcessorError, Row
from splitserve.grammar_compiler import compile_grammar, describe_error
from splitserve.vocabulary import end_token_ids, load_tokenizer

_CACHED_GRAMMARS = 64
_THREADS = 2  # so that one slow grammar does not hold up the others


class _Vocabulary(NamedTuple):
    """A model's vocabulary and its tokenizer's may differ in size."""

    tokenizer_size: int
    end_ids: list[int]
    mask_bytes: int

    def can_roll_back(self, token: int) -> bool:
        """llguidance may take an end token in without counting it, and then rolls back too far."""
        return token < self.tokenizer_size and token not in self.end_ids


class Grammars:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        tokenizer = load_tokenizer(folder)
        source, end_ids = tokenizer.backend_tokenizer.to_str(), end_token_ids(folder, tokenizer)
        self._vocabulary = _Vocabulary(len(tokenizer), end_ids, 4 * -(-vocab_size // 32))
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)
        try:
            self._tokenizer: LLTokenizer | None = LLTokenizer(source, eos_token=end_ids)
        except ValueError:  # routers find the same, and refuse structured requests
            self._tokenizer = None

    async def mask(self, grammar: str, tokens: list[int], prompt_tokens: int) -> "GrammarMask":
        """`tokens` may end in output that another worker produced."""

        def prepare() -> GrammarMask:
            compiled = self._compiled(grammar)
            return GrammarMask(compiled, self._vocabulary, tokens, prompt_tokens)

        return await asyncio.get_running_loop().run_in_executor(self._threads, prepare)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _compile(self, grammar: str) -> LLMatcher:
        if self._tokenizer is None:
            raise ProcessorError("this model's tokenizer does not suit grammars")
        return compile_grammar(self._tokenizer, grammar)


class GrammarMask:
    _matcher: LLMatcher
    _read: int  # tokens

    def __init__(
        self, compiled: LLMatcher, vocabulary: _Vocabulary, tokens: list[int], prompt_tokens: int
    ) -> None:
        self._compiled = compiled
        self._prompt_tokens = prompt_tokens
        self._vocabulary = vocabulary
        self._restart(tokens)

    def edit(self, tokens: list[int], drafts: list[int], rows: list[Row]) -> None:
        matcher = self._matcher
        matcher.consume_tokens(tokens[self._read :])
        self._read = len(tokens)
        rows[0].mask = self._next_mask()
        if matcher.is_error():
            raise ProcessorError(f"the grammar cannot go on: {describe_error(matcher)}")
        # The rows after an end, or after a draft that the grammar forbids, are never read.
        allowed = list(itertools.takewhile(self._vocabulary.can_roll_back, drafts))
        allowed = allowed[: matcher.validate_tokens(allowed)] if allowed else []
        for draft, row in zip(allowed, rows[1:], strict=False):
            matcher.consume_token(draft)
            row.mask = self._next_mask()
        if allowed:
            matcher.rollback(len(allowed))
        if matcher.is_error():  # it would stay so, for a guess that may not be kept
            self._restart(tokens)

    def _restart(self, tokens: list[int]) -> None:
        self._matcher = self._compiled.deep_copy()
        self._read = len(tokens)
        self._matcher.consume_tokens(tokens[self._prompt_tokens :])

    def _next_mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():  # its mask would allow an end, as if the answer were whole
            mask = b""
        return mask[: self._vocabulary.mask_bytes].ljust(self._vocabulary.mask_bytes, b"\0")
