"""Holds a sequence to a grammar: compiled off the step loop, and cached."""

import asyncio
import functools
import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from splitserve.engine.processors import ProcessorError, Row
from splitserve.grammar_compiler import compile_grammar, describe_error
from splitserve.vocabulary import end_token_ids, load_tokenizer

DRAFT_MASKS_S = 0.001  # for one sequence in a step: the whole batch waits for them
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
        self._mask(rows[0])
        if matcher.is_error():
            raise ProcessorError(f"the grammar cannot go on: {describe_error(matcher)}")
        allowed = list(itertools.takewhile(self._vocabulary.can_roll_back, drafts))
        allowed = allowed[: matcher.validate_tokens(allowed)] if allowed else []
        taken, deadline_s = 0, time.thread_time() + DRAFT_MASKS_S
        while taken < len(allowed) and time.thread_time() < deadline_s:
            matcher.consume_token(allowed[taken])
            taken += 1
            self._mask(rows[taken])
        for row in rows[1:]:
            row.usable = row.mask is not None
        if taken:
            matcher.rollback(taken)
        if matcher.is_error():  # it would stay so, for a guess that may not be kept
            self._restart(tokens)

    def _restart(self, tokens: list[int]) -> None:
        self._matcher = self._compiled.deep_copy()
        self._read = len(tokens)
        self._matcher.consume_tokens(tokens[self._prompt_tokens :])

    def _mask(self, row: Row) -> None:
        if row.wanted:
            mask, size = self._matcher.compute_bitmask(), self._vocabulary.mask_bytes
            row.mask = None if self._matcher.is_error() else mask[:size].ljust(size, b"\0")
