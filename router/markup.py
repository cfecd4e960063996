"""How models mark their reasoning and their tool calls."""

from dataclasses import dataclass
from typing import Literal

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class CallFormat:
    """A call is `{"name": ..., arguments_key: {...}}`. With no opener, it begins the answer."""

    opener: str
    closer: str
    arguments_key: str


HERMES = CallFormat("<tool_call>", "</tool_call>", "arguments")  # Qwen's too
LLAMA3 = CallFormat("", ";", "parameters")
MARKERS = (THINK, END_THINK, HERMES.opener, HERMES.closer)


@dataclass(frozen=True, slots=True)
class Markup:
    """What one request's answers may hold beside plain text."""

    reasoning: Literal["none", "possible", "begun"]  # begun by the prompt
    calls: CallFormat
    tool_names: frozenset[str]
