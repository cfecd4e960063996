"""Gathers what placement needs, and charges the workers that it chooses."""

import asyncio
from dataclasses import dataclass

from splitserve.block_hash import extend_hashes, reusable_blocks
from splitserve.config import Config
from splitserve.directory.lookup import Directory
from splitserve.errors import UnavailableError
from splitserve.router.fleet import Fleet
from splitserve.router.link import Link
from splitserve.router.placement import Candidate, place
from splitserve.router.shape import LONG_OUTPUT_TOKENS

_WORKER_WAIT_S = 60  # for a request that was accepted: long enough to replace a small worker
_FOREIGN_JOB_TOKENS = LONG_OUTPUT_TOKENS // 2  # what another router's job is taken to have left


class Charge:
    """Work that a worker is expected to do, counted from the moment it is chosen."""

    def __init__(self, link: Link, tokens: int) -> None:
        self.link = link
        self._tokens = tokens
        link.charged_tokens += tokens

    def settle(self) -> None:
        self.link.charged_tokens -= self._tokens
        self._tokens = 0


@dataclass(frozen=True, slots=True)
class Booking:
    prompt: Charge  # on the decode worker itself unless there is a hand-off
    output: Charge
    reason: str

    @property
    def decode(self) -> Link:
        return self.output.link

    @property
    def prefill(self) -> Link | None:
        return None if self.prompt.link is self.decode else self.prompt.link


class Dispatcher:
    def __init__(self, config: Config, fleet: Fleet, directory: Directory | None) -> None:
        self._config = config
        self._fleet = fleet
        self._directory = directory

    async def book(self, token_ids: list[int], output_tokens: int, cacheable: bool) -> Booking:
        """A prompt to be scored is not `cacheable`: it is computed whatever workers hold."""
        try:
            async with asyncio.timeout(_WORKER_WAIT_S):
                while not (booking := await self._try_booking(token_ids, output_tokens, cacheable)):
                    if self._fleet.closed:
                        raise UnavailableError("the router is shutting down")
                    if not self._fitting(len(token_ids), output_tokens):
                        await self._fleet.next_change()
        except TimeoutError:
            raise UnavailableError(f"no worker became ready in {_WORKER_WAIT_S} s") from None
        return booking

    def book_beside(self, first: Booking, output_tokens: int) -> Booking:
        """For another answer to a prompt whose blocks that decode worker already holds."""
        output = Charge(first.decode, min(output_tokens, LONG_OUTPUT_TOKENS))
        return Booking(Charge(first.decode, 0), output, first.reason)

    def _fitting(self, known_tokens: int, output_tokens: int) -> list[Link]:
        """Where another worker generates, a prefill worker needs room for the prompt alone."""
        links = [link for link in self._fleet.links.values() if link.alive]
        whole = [o for o in links if o.info.max_model_len >= known_tokens + output_tokens]
        if generators := [o for o in whole if o.info.role != "prefill"]:
            sources = [o for o in links if o.info.role == "prefill"]
            return generators + [o for o in sources if o.info.max_model_len >= known_tokens]
        return whole

    async def _try_booking(
        self, token_ids: list[int], output_tokens: int, cacheable: bool
    ) -> Booking | None:
        links = self._fitting(len(token_ids), output_tokens)
        chains: dict[bytes, list[bytes]] = {}
        held: dict[Link, int] = {}
        for root, size in {link.root: link.block_size for link in links}.items():
            reusable = token_ids[: reusable_blocks(len(token_ids), size) * size]
            chains[root] = extend_hashes([], root, reusable, size) if len(links) > 1 else []
            kin = [link for link in links if link.root == root]
            held |= await self._held_blocks(kin, chains[root] if cacheable else [])

        # No waiting from here on, so that each request sees the charges of the one before.
        candidates = {
            Candidate(
                id=link.info.boot_id,
                role=link.info.role,
                root=link.root,
                uncached_tokens=len(token_ids) - held[link] * link.block_size,
                backlog_tokens=link.charged_tokens + link.report.foreign_jobs * _FOREIGN_JOB_TOKENS,
                placed=link.placed,
            ): link
            for link in links
            if link.alive
        }
        if not candidates:
            return None
        placement = place(list(candidates), self._config.handoff, self._config.handoff_min_tokens)
        computer = placement.prefill or placement.decode
        for chosen in {computer, placement.decode}:
            candidates[chosen].placed += 1
            candidates[chosen].memory.remember(chains[chosen.root])
        return Booking(
            Charge(candidates[computer], computer.uncached_tokens),
            # max_tokens is often far above what is produced, so only so much of it counts.
            Charge(candidates[placement.decode], min(output_tokens, LONG_OUTPUT_TOKENS)),
            placement.reason,
        )

    async def _held_blocks(self, links: list[Link], hashes: list[bytes]) -> dict[Link, int]:
        lengths = None
        if self._directory and hashes:
            boot_ids = [link.info.boot_id for link in links]
            lengths = await self._directory.longest_prefixes(hashes, boot_ids)
        lengths = lengths or [link.memory.longest_prefix(hashes) for link in links]
        return dict(zip(links, lengths, strict=True))
