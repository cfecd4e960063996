"""The parts of a job and of a lease that both role services read and write."""

from collections.abc import Collection

from splitserve.core.retention import Retention
from splitserve.core.tenancy import Tenancy
from splitserve.engine.engine import clock_ms
from splitserve.engine.sequence import Score, Sequence
from splitserve.v1 import score_pb2
from splitserve.v1.decode_pb2 import WorkerInfo
from splitserve.v1.prefill_pb2 import Claim

_PATIENCE_MS = 60_000  # the slack of work without a deadline, so that it cannot starve


def token_problem(
    info: WorkerInfo, token_ids: Collection[int], longest: int, other_ids: Collection[int]
) -> str | None:
    """Kernels trust their input, so nothing that would overrun them may reach the engine."""
    if max(longest, len(token_ids)) > info.max_model_len:
        return f"{longest:,} tokens; max_model_len is {info.max_model_len:,}"
    every_id = [*token_ids, *other_ids]
    if not token_ids or not 0 <= min(every_id) <= max(every_id) < info.vocab_size:
        return f"token ids must be from 0 to {info.vocab_size - 1:,}, and at least one"
    return None


def apply_claim(claim: Claim, sequence: Sequence) -> None:
    slack_ms = min(claim.slack_ms, _PATIENCE_MS) if claim.HasField("slack_ms") else _PATIENCE_MS
    sequence.due_ms = clock_ms() + slack_ms
    sequence.request_priority = claim.request_priority
    sequence.cache_salt = claim.salt
    sequence.retention = Retention(claim.keep_s, claim.keep_tokens)
    if claim.tenant:
        sequence.tenancy = Tenancy(claim.tenant, claim.priority)


def claim_of(sequence: Sequence) -> Claim:
    return Claim(
        tenant=sequence.tenancy.name,
        priority=sequence.tenancy.priority,
        request_priority=sequence.request_priority,
        salt=sequence.cache_salt,
        slack_ms=sequence.due_ms - clock_ms(),
        keep_s=sequence.retention.keep_s,
        keep_tokens=sequence.retention.tokens,
    )


def score_message(score: Score) -> score_pb2.Score:
    return score_pb2.Score(**score._asdict())
