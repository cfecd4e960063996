"""Where a sequence's recurrent state lies, and when a step copies it to a snapshot.

A state is valid at one position only, so a prefix hits only up to a snapshot. One is made at the
prompt's last block boundary, where the prompt branches off a cached one, at intervals, and at the
last two boundaries of the reply. Only a lease's is certain: the others need room in the pool.
"""

from collections.abc import Sequence as ListOf

from splitserve.core.cache_layout import BlockRun, block_key
from splitserve.engine.cache_groups import Group
from splitserve.engine.sequence import Recurrence, Sequence
from splitserve.engine.step import SchedulerOutput, StateStep, StateWrite

_REPLY_SNAPSHOTS = 2  # a next turn or a move often branches off just before the last one


class StateGroup(Group):
    def needed(self, sequence: Sequence, depth: int) -> int:
        """Its own state, and one for its fill or for its prompt's snapshot."""
        return 2 * self._layout.state_blocks

    def attach(self, sequence: Sequence, depth: int, shared: list[int]) -> None:
        origin = self._pool.joined(shared[0]) if shared else None
        sequence.recurrence = Recurrence(self._allocate(), origin)

    def begin_step(self, scheduled: SchedulerOutput) -> None:
        for sequence, start, end, _ in scheduled.chunks:
            own = _recurrence(sequence)
            source = own.origin or (own.live if start else None)
            if own.origin:
                scheduled.to_release.append(own.origin[:1])
                own.origin = None
            writes = [*self._snapshots(sequence, start, end), StateWrite(end, own.live)]
            scheduled.states[sequence] = StateStep(source, writes)

    def add_drafts(self, scheduled: SchedulerOutput, sequence: Sequence, count: int) -> int:
        """Each draft needs the state from before it. Gives how many there is room for.

        The state from before the step stays too, since a step with NaN is tried again.
        """
        step, end = scheduled.states[sequence], sequence.computed
        count = min(count, self._pool.available // self._layout.state_blocks - 1)
        if count <= 0 or step.source is not _recurrence(sequence).live:
            return 0
        step.outcomes = {position: self._allocate() for position in range(end, end + count + 1)}
        step.writes[-1:] = map(StateWrite._make, step.outcomes.items())
        step.writes += self._snapshots(sequence, end, end + count)
        step.writes.sort(key=lambda write: write.position)
        return count

    def settle_drafts(self, ended: SchedulerOutput) -> None:
        """Where drafts were checked, go on with the state after those that were kept."""
        for sequence, step in ended.states.items():
            own, outcomes = sequence.recurrence, step.outcomes
            if own and own.live is step.source and sequence.computed in outcomes:
                own.live, outcomes[sequence.computed] = outcomes[sequence.computed], own.live
            if outcomes:
                self._pool.release([blocks[0] for blocks in outcomes.values()])

    def commit(self, sequence: Sequence, depth: int) -> None:
        own = _recurrence(sequence)
        for point in sorted(point for point in own.pending if point <= depth):
            first = own.pending.pop(point)[0]
            entry = self.publish(first, sequence.hashes, point - 1, sequence.tenancy)
            self._pool.release([first])
            if not self._is_lasting(sequence, point):
                own.recent.append(entry)
        while len(own.recent) > _REPLY_SNAPSHOTS:
            self._pool.drop_unused(own.recent.pop(0))
        if self._ends_lease(sequence, depth) and not own.origin:
            # No step writes it again.
            self.publish(own.live[0], sequence.hashes, depth - 1, sequence.tenancy)

    def jump(self, sequence: Sequence, depth: int, shared: list[int], filled: set[int]) -> None:
        own = _recurrence(sequence)
        self._release([blocks[0] for blocks in (own.origin, *own.pending.values()) if blocks])
        own.origin, own.pending = self._pool.joined(shared[0]), {}

    def reserve(self, sequence: Sequence, depth: int) -> list[int]:
        return list(self._allocate())

    def run(self, sequence: Sequence) -> BlockRun:
        own = _recurrence(sequence)
        return BlockRun(self.index, sequence.committed - 1, own.origin or own.live)

    def held(self, sequence: Sequence) -> ListOf[int]:
        if not (own := sequence.recurrence):
            return []
        return [blocks[0] for blocks in (own.origin, *own.pending.values(), own.live) if blocks]

    def _snapshots(self, sequence: Sequence, start: int, end: int) -> list[StateWrite]:
        """One that a rejected draft has left pending is written again."""
        pending, size = _recurrence(sequence).pending, self._layout.block_size
        writes = []
        for depth in range(start // size + 1, end // size + 1):
            has_room = self._pool.available >= self._layout.state_blocks
            if depth not in pending and has_room and self._wants_snapshot(sequence, depth):
                pending[depth] = self._allocate()
            if depth in pending:
                writes.append(StateWrite(depth * size, pending[depth]))
        return writes

    def _wants_snapshot(self, sequence: Sequence, depth: int) -> bool:
        if self._ends_lease(sequence, depth):
            return False
        hashes = sequence.hashes
        if depth <= len(hashes) and block_key(self.index, hashes[depth - 1]) in self._pool.entries:
            return False
        is_at_the_end = (depth + _REPLY_SNAPSHOTS) * self._layout.block_size > len(sequence.tokens)
        return self._is_lasting(sequence, depth) or (
            depth > sequence.prompt_depth and is_at_the_end
        )

    def _is_lasting(self, sequence: Sequence, depth: int) -> bool:
        is_marked = depth in (sequence.prompt_depth, sequence.branch_depth)
        return is_marked or depth % self._layout.snapshot_interval == 0

    def _ends_lease(self, sequence: Sequence, depth: int) -> bool:
        return not sequence.params and depth * self._layout.block_size == len(sequence.tokens)

    def _allocate(self) -> ListOf[int]:
        return self._pool.allocate_joined(self._layout.state_blocks)


def _recurrence(sequence: Sequence) -> Recurrence:
    assert sequence.recurrence
    return sequence.recurrence
