"""Whether a request's prefix is kept for a later turn, how much of it, and for how long."""

from splitserve.core.requests.chat import Chat, NamedChoice
from splitserve.core.requests.sampling import RequestOptions
from splitserve.core.retention import LONGEST_KEEP_S, SHORT_KEEP_S, Retention


def retention_of(options: RequestOptions, chat: Chat | None, marked_tokens: int) -> Retention:
    """`marked_tokens` is where the last message with a `cache_control` ends, or 0 at the end."""
    whole_s = [options.cache_control.keep_s] if options.cache_control else []
    if options.prompt_cache_retention == "24h":
        whole_s.append(LONGEST_KEEP_S)
    elif options.prompt_cache_retention or options.prompt_cache_key or (chat and _is_agent(chat)):
        whole_s.append(SHORT_KEEP_S)
    marked_s = [mark.keep_s for _, mark in chat.cache_marks] if chat else []
    return Retention(max(whole_s + marked_s, default=0.0), 0 if whole_s else marked_tokens)


def _is_agent(chat: Chat) -> bool:
    """A call's result will come back. A named tool mostly just gives one answer its form."""
    return bool(chat.callable_tools) and not isinstance(chat.tool_choice, NamedChoice)
