"""Reads a router's job as a sequence for the engine."""

from splitserve.core.tenancy import Tenancy
from splitserve.engine.engine import clock_ms
from splitserve.engine.sequence import GenerationParams, PromptScoring, Sequence
from splitserve.v1.decode_pb2 import Job
from splitserve.v1.prefill_pb2 import Claim

_PATIENCE_MS = 60_000  # the slack of work without a deadline, so that it cannot starve


def read_claim(claim: Claim) -> tuple[Tenancy, float]:
    """With the time at which it is due."""
    slack_ms = min(claim.slack_ms, _PATIENCE_MS) if claim.HasField("slack_ms") else _PATIENCE_MS
    tenancy = Tenancy(claim.tenant, claim.priority) if claim.tenant else Tenancy()
    return tenancy, clock_ms() + slack_ms


def claim_of(sequence: Sequence) -> Claim:
    (name, priority), salt = sequence.tenancy, sequence.cache_salt
    return Claim(tenant=name, priority=priority, salt=salt, slack_ms=sequence.due_ms - clock_ms())


def sequence_of(job: Job, parent: Sequence | None) -> Sequence:
    params = GenerationParams(
        max_tokens=job.max_tokens,
        min_tokens=job.min_tokens,
        temperature=job.temperature,
        top_k=job.top_k,
        top_p=job.top_p,
        min_p=job.min_p,
        repetition_penalty=job.repetition_penalty or 1,
        frequency_penalty=job.frequency_penalty,
        presence_penalty=job.presence_penalty,
        logit_bias=dict(job.logit_bias),
        seed=job.seed,
        choice=job.choice,
        stop_token_ids=frozenset(job.stop_token_ids),
        num_top_logprobs=job.num_top_logprobs if job.HasField("num_top_logprobs") else None,
    )
    tokens = list(job.token_ids)
    scoring = (
        PromptScoring(tokens[1 : job.prompt_tokens], job.num_top_logprobs)
        if job.score_prompt
        else None
    )
    tenancy, due_ms = read_claim(job.claim)
    return Sequence(
        tokens,
        job.prompt_tokens,
        params,
        wants_fill=job.HasField("source"),
        processors=params.new_processors(job.prompt_tokens),
        scoring=scoring,
        parks=job.parks,
        parent=parent,
        tenancy=tenancy,
        cache_salt=job.claim.salt,
        due_ms=due_ms,
    )
