"""Made-up workers that feed real publishers, as those of a busy cluster would."""

import asyncio
import os
import random
import uuid
from collections import deque

from splitserve.kv_transfer.directory.lookup import Directory
from splitserve.kv_transfer.directory.publisher import Publisher
from splitserve.kv_transfer.directory.runs import Link

PROMPT_BLOCKS, REPLY_BLOCKS = 500, 19  # 8,000 tokens in and 300 out
BLOCK_S = 0.32  # to generate one, at a TPOT of 20 ms
_CHUNKS, _CHUNK_S = 4, 0.07  # of a prefill
_SHORTLIST = 16


def links_of(chain: list[bytes], first: int = 0) -> dict[bytes, Link]:
    return {chain[d]: Link(chain[d - 1] if d else None, d) for d in range(first, len(chain))}


def random_chain(blocks: int) -> list[bytes]:
    data = os.urandom(32 * blocks)
    return [data[at : at + 32] for at in range(0, len(data), 32)]


class FullPool:
    """Each block that it gains evicts one, from the tail of the request that ended first."""

    def __init__(self, url: str) -> None:
        self.boot_id = uuid.uuid4().hex
        self.publisher = Publisher(url, self.boot_id)
        self._idle: deque[bytes] = deque()
        self._is_open = True

    def fill(self, chain: list[bytes], first: int = 0) -> None:
        self.publisher.update(0, links_of(chain, first))
        self.release(chain[first:])

    def gain(self, chain: list[bytes], first: int) -> None:
        evicted = dict.fromkeys(self._idle.popleft() for _ in chain[first:])
        self.publisher.update(0, evicted | links_of(chain, first))

    def release(self, blocks: list[bytes]) -> None:
        self._idle.extend(reversed(blocks))

    async def close(self) -> None:
        if self._is_open:
            self._is_open = False
            await self.publisher.close()


async def serve(
    directory: Directory,
    fleet: list[FullPool],
    prefill: FullPool,
    decode: FullPool,
    system_prompt: list[bytes],
) -> bool:
    """One request that is new past its system prompt. Gives whether its look-up was answered."""
    shared = len(system_prompt)
    end = shared + PROMPT_BLOCKS
    chain = system_prompt + random_chain(PROMPT_BLOCKS + REPLY_BLOCKS)
    shortlist = [pool.boot_id for pool in random.sample(fleet, min(_SHORTLIST, len(fleet)))]
    found = await directory.holdings(chain[:end], shortlist)
    if found is not None and any(found[boot_id].blocks != shared for boot_id in shortlist):
        raise RuntimeError("the directory's answer differs from what the workers published")
    for first in range(shared, end, PROMPT_BLOCKS // _CHUNKS):
        await asyncio.sleep(_CHUNK_S)
        prefill.gain(chain[: first + PROMPT_BLOCKS // _CHUNKS], first)
    prefill.release(chain[shared:end])
    decode.gain(chain[:end], shared)
    for first in range(end, len(chain)):
        await asyncio.sleep(BLOCK_S)
        decode.gain(chain[: first + 1], first)
    decode.release(chain[shared:])
    return found is not None
