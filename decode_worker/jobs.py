"""Reads a router's job as a sequence for the engine."""

from splitserve.engine.sequence import GenerationParams, PromptScoring, Sequence
from splitserve.kv_transfer.messages import apply_claim
from splitserve.v1.decode_pb2 import Job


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
    sequence = Sequence(
        list(job.token_ids),
        job.prompt_tokens,
        params,
        wants_fill=job.HasField("source"),
        processors=params.new_processors(job.prompt_tokens),
        parks=job.parks,
        parent=parent,
    )
    apply_claim(job.claim, sequence)
    if job.score_prompt:
        targets = sequence.tokens[1 : job.prompt_tokens]
        sequence.scoring = PromptScoring(targets, job.num_top_logprobs)
    return sequence
