"""Tries each new grammar in a process of its own, which a time limit can end.

So a client hears of a bad one before its stream starts, and no worker meets one that compiles
for minutes or overflows the compiler's stack.
"""

import asyncio
import contextlib
import hashlib
import json
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections import OrderedDict, defaultdict

from splitserve.core.errors import UnavailableError
from splitserve.text import grammar_compiler
from splitserve.text.tokenizer import Tokenizer

TIME_LIMIT_S = 5
_REMEMBERED = 256
_ANSWER_BYTES = 16 << 20


class GrammarTrial:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._process: Process | None = None
        self._turn = asyncio.Lock()
        self._lines = defaultdict[str, asyncio.Lock](asyncio.Lock)  # so that tenants alternate
        self._verdicts: OrderedDict[bytes, list[str]] = OrderedDict()

    async def approve(self, grammar: str, tenant: str) -> str:
        """The grammar in the form that workers take. Raises ValueError."""
        key = hashlib.sha256(grammar.encode()).digest()
        if key not in self._verdicts:
            async with self._lines[tenant], self._turn:
                if key not in self._verdicts:
                    self._verdicts[key] = await self._try(grammar)
        self._verdicts.move_to_end(key)
        if len(self._verdicts) > _REMEMBERED:
            self._verdicts.popitem(last=False)
        problem, approved = self._verdicts[key]
        if problem:
            raise ValueError(problem)
        return approved

    async def close(self) -> None:
        if process := self._end():
            await process.wait()

    async def _try(self, grammar: str) -> list[str]:
        """What it raises is not remembered: the machine may have been at fault."""
        answer = b""
        try:
            if not self._process or self._process.returncode is not None:
                await self._start()
            async with asyncio.timeout(TIME_LIMIT_S):
                answer = await self._ask(grammar)
        except TimeoutError:
            raise ValueError(f"it takes over {TIME_LIMIT_S} s to compile") from None
        finally:
            if not answer:  # a late one would be taken for the next grammar's
                self._end()
        if not answer.endswith(b"\n"):
            raise ValueError("it is too large or too deep to compile")
        return list(json.loads(answer))

    async def _start(self) -> None:
        command = [sys.executable, "-P", "-m", grammar_compiler.__name__]
        self._process = await asyncio.create_subprocess_exec(
            *command,
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            limit=_ANSWER_BYTES,
            start_new_session=True,
        )
        source = await asyncio.to_thread(self._tokenizer.backend.to_str)
        if not await self._ask(json.dumps([source, self._tokenizer.eos_ids])):
            raise UnavailableError("the grammar compiler does not start")

    async def _ask(self, line: str) -> bytes:
        assert self._process and self._process.stdin and self._process.stdout
        self._process.stdin.write(line.encode() + b"\n")
        return await self._process.stdout.readline()

    def _end(self) -> Process | None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        return process
