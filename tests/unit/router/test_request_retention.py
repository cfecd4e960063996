"""What each way of asking for a kept prefix comes to."""

import pytest

from splitserve.core.requests.chat import Chat
from splitserve.core.requests.sampling import RequestOptions, parse
from splitserve.router.admission.retention import retention_of

MARK = {"cache_control": {"type": "ephemeral"}}
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
SYSTEM = {"role": "system", "content": "s" * 300}
USER = {"role": "user", "content": "u" * 200}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
TOOL = {"type": "function", "function": {"name": "f"}}


def retention(options, **chat):
    """How long, and how many tokens are left out of a prompt that has one for each character."""
    chat = parse(Chat, {"messages": [SYSTEM, USER]} | chat)
    keep_s, tokens = retention_of(parse(RequestOptions, options), chat, chat.count_chars())
    return keep_s, chat.count_chars() - tokens if tokens else 0


@pytest.mark.parametrize(
    ("options", "chat", "expected"),
    [
        ({}, {}, (0, 0)),
        ({"prompt_cache_key": "session"}, {}, (300, 0)),
        ({"prompt_cache_retention": "in-memory"}, {}, (300, 0)),
        ({"prompt_cache_retention": "24h"}, {}, (86_400, 0)),
        (HOUR, {}, (3600, 0)),
        ({}, {"tools": [TOOL]}, (300, 0)),
        ({}, {"tools": [TOOL], "tool_choice": "none"}, (0, 0)),
        ({}, {"tools": [TOOL], "tool_choice": TOOL}, (0, 0)),
        ({}, {"tools": [TOOL | HOUR], "tool_choice": TOOL}, (3600, 200)),
        ({}, {"messages": [SYSTEM | MARK, USER]}, (300, 200)),
        ({}, {"messages": [SYSTEM | MARK, USER, CALL]}, (300, 203)),
        ({}, {"messages": [SYSTEM | HOUR, USER | MARK]}, (3600, 0)),
        ({"prompt_cache_key": "session"}, {"messages": [SYSTEM | HOUR, USER]}, (3600, 0)),
        (
            {},
            {"messages": [SYSTEM | {"content": [{"type": "text", "text": "s", **HOUR}]}, USER]},
            (3600, 200),
        ),
    ],
)
def test_each_way_of_asking(options, chat, expected):
    assert retention(options, **chat) == expected
