"""What each way of asking for a kept prefix comes to."""

from pathlib import Path

import pytest

from splitserve.core.requests.chat import Chat
from splitserve.core.requests.sampling import RequestOptions, parse
from splitserve.router.admission.prompts import ModelLimits, tokenize
from splitserve.router.admission.retention import retention_of
from splitserve.text.tokenizer import Tokenizer

MARK = {"cache_control": {"type": "ephemeral"}}
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
SYSTEM = {"role": "system", "content": "s" * 300}
USER = {"role": "user", "content": "u" * 200}
TOOL = {"type": "function", "function": {"name": "f"}}
LIMITS = ModelLimits(vocab_size=1 << 20, max_model_len=4096, long_input_tokens=256)


async def retention(tiny, options=None, **chat):
    """How long, and how many of the prompt's last tokens are left out."""
    chat = parse(Chat, {"messages": [SYSTEM, USER]} | chat)
    prompt = await tokenize(chat, Tokenizer(Path(tiny)), LIMITS)
    keep_s, tokens = retention_of(parse(RequestOptions, options or {}), chat, prompt.marked_tokens)
    return keep_s, len(prompt.ids) - tokens if tokens else 0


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
        ({}, {"messages": [SYSTEM | HOUR, USER | MARK]}, (3600, 0)),
        ({"prompt_cache_key": "session"}, {"messages": [SYSTEM | HOUR, USER]}, (3600, 0)),
        (
            {},
            {"messages": [SYSTEM | {"content": [{"type": "text", "text": "s", **HOUR}]}, USER]},
            (3600, 200),
        ),
    ],
)
async def test_each_way_of_asking(tiny, options, chat, expected):
    assert await retention(tiny, options, **chat) == expected
