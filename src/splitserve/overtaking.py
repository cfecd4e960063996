"""Which prompts need not wait for long ones: the scheduler's rule, which the router predicts."""

LONG_SHARE = 0.25  # of a step's prefill budget, which long prompts keep while a brief one waits
SHARED_STEP = 0.25  # of it, which is all that a step takes while tenants share the worker


def is_brief(uncached_tokens: int, chunk_tokens: int) -> bool:
    return 2 * uncached_tokens <= chunk_tokens
