"""Names the kind of load that a request is."""

from splitserve.config import Shape

_LONG_OUTPUT_TOKENS = 256
_LONG_CONVERSATION_REPLIES = 3


def classify(
    *,
    prompt_tokens: int,
    max_tokens: int | None,
    past_replies: int,
    structured_or_parallel: bool,
    long_input_tokens: int,
) -> Shape:
    """A request that gives no `max_tokens` says nothing of its output."""
    long_input = prompt_tokens >= long_input_tokens
    if structured_or_parallel:
        return "structured_or_parallel"
    if past_replies >= _LONG_CONVERSATION_REPLIES or (past_replies and long_input):
        return "long_conversation"
    if max_tokens and max_tokens >= _LONG_OUTPUT_TOKENS and max_tokens > prompt_tokens:
        return "long_output"
    return "long_input" if long_input else "short"
