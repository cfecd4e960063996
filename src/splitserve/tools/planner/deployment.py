"""The workers of a simulated cluster, and their roles."""

from dataclasses import dataclass, replace

import simpy

from splitserve.config import Config, Role
from splitserve.control.scaling import Split
from splitserve.core.cache_layout import CacheLayout
from splitserve.engine.step import SchedulerLimits
from splitserve.router.placement.facts import Worker
from splitserve.router.placement.shortlist import WorkerIndex
from splitserve.tools.planner.hardware import Costs, Hardware
from splitserve.tools.planner.worker import VirtualWorker, WorkClock
from splitserve.worker.profiles import role_profiles

MAX_WORKERS = 4096
_MOST_TOKENS = 2**30  # of a sequence, where every layer has a window and so the pool sets no limit


@dataclass(frozen=True, slots=True)
class Setting:
    """A cluster to simulate."""

    config: Config
    hardware: Costs
    block_tokens: int  # the configured size, or a multiple of it
    jumps: bool = True

    @property
    def roles(self) -> list[Role]:
        return [role for role, count in self.config.counts.items() if count]

    @property
    def generator(self) -> Role:
        return "decode" if self.config.decode else "colocated"

    def of(self, role: Role) -> Hardware:
        costs = self.hardware
        return costs if isinstance(costs, Hardware) else costs[self.config.ranks(role)]

    def profile(self, role: Role) -> SchedulerLimits:
        return role_profiles(self.config, self.of(role).device, self.of(role).threads)[role]

    def pool_tokens(self, role: Role) -> int:
        return (self.config.kv_blocks or 0) * self.config.block_size or self.of(role).pool_tokens

    def layout(self, role: Role) -> CacheLayout:
        """In blocks of `block_tokens`. A state keeps its size, and so takes fewer of them."""
        real = self._real_layout(role)
        times = self.block_tokens // real.block_size
        groups = tuple(
            group if group.kind == "state" else replace(group, part_bytes=times * group.part_bytes)
            for group in real.groups
        )
        return CacheLayout(self.block_tokens, groups, real.ranks)

    def longest_tokens(self, role: Role) -> int:
        """The longest sequence that such a worker's pool serves."""
        blocks = self.pool_tokens(role) // self.config.block_size
        return self._real_layout(role).longest_tokens(
            blocks, self._chunk_tokens(role), _MOST_TOKENS
        )

    def transfer_ms(self, role: Role, tokens: int) -> float:
        """To such a worker. Its ranks read side by side, but share the links of fewer sources."""
        reader = self.of(role)
        sources = self.of("prefill").ranks if self.config.prefill else reader.ranks
        return reader.transfer_ms(tokens) * max(reader.ranks / sources, 1)

    def facts(self, name: str, role: Role) -> Worker:
        profile, layout, longest = self.profile(role), self.layout(role), self.longest_tokens(role)
        # Coarse blocks round up further, and what fits in the real pool must fit in them too.
        peak_blocks = layout.peak_blocks(longest, self._chunk_tokens(role))
        blocks = max(layout.blocks_for(self.pool_tokens(role)), peak_blocks)
        return Worker(
            id=name,
            role=role,
            kv_key=b"",
            layout=layout,
            max_model_len=longest,
            max_num_seqs=profile.max_num_seqs,
            chunk_tokens=profile.max_num_batched_tokens,
            chunk_tokens_beside_decode=profile.max_prefill_beside_decode,
            cost=self.of(role).step.cost(),
            pull_block_ms=self.transfer_ms(role, self.block_tokens),
            total_blocks=blocks,
            free_blocks=blocks,
            spare_blocks=blocks,
        )

    def _real_layout(self, role: Role) -> CacheLayout:
        return self.of(role).layout or CacheLayout(self.config.block_size)

    def _chunk_tokens(self, role: Role) -> int:
        """The largest of any role, since a worker's role may change."""
        profiles = role_profiles(self.config, self.of(role).device, self.of(role).threads)
        return max(profile.max_num_batched_tokens for profile in profiles.values())


class VirtualDeployment:
    def __init__(self, env: simpy.Environment, setting: Setting) -> None:
        self.workers: dict[Worker, VirtualWorker] = {}  # that take requests
        self.started: list[VirtualWorker] = []
        self._env, self._setting = env, setting
        roles = [role for role, count in setting.config.counts.items() for _ in range(count)]
        self._clock = WorkClock(env, setting.of(setting.generator).contention, len(roles))
        for role in roles:
            self._start(role)
        self.index = WorkerIndex(self.workers)

    @property
    def split(self) -> Split:
        return Split(len(self._of("prefill")), len(self._of("decode")))

    def resize(self, split: Split) -> None:
        """Of workers of one size: roles first, and of those that may change, the least loaded."""
        wanted: dict[Role, int] = {"prefill": split.prefill, "decode": split.decode}
        spare = [worker for role, count in wanted.items() for worker in self._of(role)[count:]]
        for role, count in wanted.items():
            for _ in range(count - len(self._of(role))):
                if spare:
                    self._change_role(spare.pop(), role)
                else:
                    self._start(role)
        for worker in spare:  # it finishes what it has
            del self.workers[worker]
        self.index = WorkerIndex(self.workers)

    def _of(self, role: Role) -> list[Worker]:
        """The busiest first."""
        loads = {w: w.account.load(self._env.now) for w in self.workers if w.role == role}
        return sorted(loads, key=lambda w: (-loads[w].output_tokens, -loads[w].backlog_ms))

    def _start(self, role: Role) -> None:
        facts = self._setting.facts(f"worker-{len(self.started)}", role)
        profile, jumps = self._setting.profile(role), self._setting.jumps
        self.started.append(VirtualWorker(self._env, self._clock, facts, profile, jumps))
        self.workers[facts] = self.started[-1]

    def _change_role(self, facts: Worker, role: Role) -> None:
        facts.role = role
        self.workers[facts].change_limits(self._setting.profile(role))
