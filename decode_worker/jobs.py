"""Reads a router's job as a sequence for the engine."""

from typing import cast

from splitserve.core.sampling_params import SPECS, SamplingParams
from splitserve.engine.processors import mask_bytes
from splitserve.engine.sequence import GenerationParams, PromptScoring, Sequence
from splitserve.kv_transfer.messages import apply_claim
from splitserve.v1.decode_pb2 import Job


def edited_ids(job: Job) -> list[int]:
    """The tokens whose logits it may change one by one."""
    banned = (token for word in job.bad_words for token in word.token_ids[-1:])
    return [*job.logit_bias, *job.stop_token_ids, *banned]


def sequence_of(job: Job, parent: Sequence | None, vocab_size: int) -> Sequence:
    mask, size = job.allowed_token_mask, mask_bytes(vocab_size)
    params = GenerationParams(
        max_tokens=job.max_tokens,
        min_tokens=job.min_tokens,
        logit_bias=dict(job.logit_bias),
        bad_words=[tuple(word.token_ids) for word in job.bad_words],
        allowed_token_mask=mask[:size].ljust(size, b"\0") if mask else None,
        seed=job.seed,
        choice=job.choice,
        stop_token_ids=frozenset(job.stop_token_ids),
        num_top_logprobs=job.num_top_logprobs if job.HasField("num_top_logprobs") else None,
        **_sampling_params(job),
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


def _sampling_params(job: Job) -> SamplingParams:
    """One that the router did not send takes its default.

    It reads as absent if its field is optional, or as a 0 that is below its range.
    """
    params = {}
    for name, spec in SPECS.items():
        value = getattr(job, name)
        is_optional = job.DESCRIPTOR.fields_by_name[name].has_presence
        is_sent = job.HasField(name) if is_optional else value >= spec.minimum  # type: ignore[arg-type]
        params[name] = value if is_sent else spec.default
    return cast(SamplingParams, params)
