"""One step of an engine as it really went, which `splitserve profile` fits costs to."""

from typing import NamedTuple


class LoggedStep(NamedTuple):
    ended_s: float  # by the wall clock, so that those of neighbours can be laid side by side
    took_ms: float  # since the step before it or an idle spell, less any drafting
    sampled_tokens: float  # these four are the terms of `StepCost`
    attended_tokens: float
    prompt_tokens: float
    prompt_pairs: float
