"""Holds a sequence to a grammar: compiled off the step loop, and cached."""

import asyncio
import functools
import itertools
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from splitserve.engine.processors import ProcessorError, Row, StateLostError
from splitserve.text.grammar_compiler import compile_grammar, describe_error
from splitserve.text.vocabulary import end_token_ids, load_tokenizer

DRAFT_MASKS_S = 0.001  # for one sequence in a step: the whole batch waits for them
_APART_S = 60  # after two shared lexers have failed within this time, none is shared for as long
_WORTH_RESUMING_TOKENS = 64  # a grammar whose own lexer lasts fewer is too much for any
_REPLAYED_TOKENS = 64  # between two masks, each of which gives the lexer its fuel anew
# Only a lexer that has failed refuses a token that its mask allowed.
_FAILED_LEXER = re.compile("lexer error|doesn't satisfy the grammar")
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


class _Compiled:
    """A matcher's copies share its lexer, which fails them all once it has grown too large."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self.compile = functools.partial(compile_grammar, tokenizer, grammar)
        self._matcher: LLMatcher | None = None
        self._failed_s = self._apart_until_s = -math.inf

    def shared_matcher(self) -> LLMatcher | None:
        """None while its lexers keep failing, or that would spend their streams' retry budgets."""
        if time.monotonic() < self._apart_until_s:
            return None
        matcher = self._matcher  # another thread may discard it
        if matcher is None:
            matcher = self._matcher = self.compile()
        return matcher

    def discard(self, matcher: LLMatcher) -> None:
        if self._matcher is matcher:
            self._matcher = None
            now_s = time.monotonic()
            if now_s < self._failed_s + _APART_S:
                self._apart_until_s = now_s + _APART_S
            self._failed_s = now_s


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

    def _compile(self, grammar: str) -> _Compiled:
        if self._tokenizer is None:
            raise ProcessorError("this model's tokenizer does not suit grammars")
        return _Compiled(self._tokenizer, grammar)


class GrammarMask:
    _matcher: LLMatcher
    _read: int  # tokens

    def __init__(
        self, compiled: _Compiled, vocabulary: _Vocabulary, tokens: list[int], prompt_tokens: int
    ) -> None:
        self._compiled = compiled
        self._prompt_tokens = prompt_tokens
        self._vocabulary = vocabulary
        self._first_tokens = len(tokens)
        shared = compiled.shared_matcher()
        self._is_shared = shared is not None and self._start_from(shared, tokens)
        if not self._is_shared:
            self._start_from(compiled.compile(), tokens)

    def edit(self, tokens: list[int], drafts: list[int], rows: list[Row]) -> None:
        self._advance(tokens)
        self._mask(rows[0])
        matcher = self._matcher
        if matcher.is_error():
            has_lasted = len(tokens) - self._first_tokens >= _WORTH_RESUMING_TOKENS
            if self._discard_failed_lexer() and (self._is_shared or has_lasted):
                raise StateLostError("its grammar's lexer has to be replaced")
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
        # A dead end would stay, for a guess that may not be kept. The next step sees a lexer's end.
        if matcher.is_error() and not self._discard_failed_lexer():
            self._restart(tokens)

    def _start_from(self, start: LLMatcher, tokens: list[int]) -> bool:
        """Whether its lexer lasts up to the next mask."""
        self._start = start
        self._restart(tokens)
        self._matcher.compute_bitmask()
        return not self._discard_failed_lexer()

    def _restart(self, tokens: list[int]) -> None:
        self._matcher = self._start.deep_copy()
        self._read = self._prompt_tokens
        self._advance(tokens)

    def _advance(self, tokens: list[int]) -> None:
        for first in range(self._read, len(tokens), _REPLAYED_TOKENS):
            if first > self._read:
                self._matcher.compute_bitmask()
            self._matcher.consume_tokens(tokens[first : first + _REPLAYED_TOKENS])
        self._read = len(tokens)

    def _discard_failed_lexer(self) -> bool:
        failed = bool(_FAILED_LEXER.search(self._matcher.get_error()))
        if failed:
            self._compiled.discard(self._start)
        return failed

    def _mask(self, row: Row) -> None:
        if row.wanted:
            mask, size = self._matcher.compute_bitmask(), self._vocabulary.mask_bytes
            row.mask = None if self._matcher.is_error() else mask[:size].ljust(size, b"\0")
