"""Whether a request's prefix is kept for a later turn, how much of it, and for how long."""

from splitserve.core.requests.chat import Chat, NamedChoice
from splitserve.core.requests.sampling import RequestOptions
from splitserve.core.retention import LONGEST_KEEP_S, SHORT_KEEP_S, Retention


def retention_of(options: RequestOptions, chat: Chat | None, prompt_tokens: int) -> Retention:
    whole_s = [options.cache_control.keep_s] if options.cache_control else []
    if options.prompt_cache_retention == "24h":
        whole_s.append(LONGEST_KEEP_S)
    elif options.prompt_cache_retention or options.prompt_cache_key or (chat and _is_agent(chat)):
        whole_s.append(SHORT_KEEP_S)
    marks = chat.cache_marks if chat else []
    keep_s = max(whole_s + [mark.keep_s for _, mark in marks], default=0.0)
    if whole_s or not (chat and marks):
        return Retention(keep_s)
    return Retention(keep_s, _tokens_through(chat, marks[-1][0], prompt_tokens))


def _tokens_through(chat: Chat, index: int, prompt_tokens: int) -> int:
    """About where that message ends, by its share of the characters. 0 if it is the last."""
    later_chars = sum(message.count_chars() for message in chat.messages[index + 1 :])
    if not later_chars:
        return 0
    return max(prompt_tokens - prompt_tokens * later_chars // chat.count_chars(), 1)


def _is_agent(chat: Chat) -> bool:
    """A call's result will come back. A named tool mostly just gives one answer its form."""
    return bool(chat.callable_tools) and not isinstance(chat.tool_choice, NamedChoice)
