"""What one request's answers may hold beside plain text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from splitserve.text.formats.known import THINK_TAGS
from splitserve.text.formats.layout import CallFormat, ReasoningFormat

Reasoning = Literal["none", "possible", "begun"]  # "begun" if the prompt opened the thought


@dataclass(frozen=True, slots=True)
class Markup:
    reasoning: Reasoning
    calls: CallFormat
    tools: Mapping[str, object]  # the schema of each tool that the model may call
    constrained: bool = False  # a grammar holds the calls, and starts only after the reasoning
    thoughts: ReasoningFormat = THINK_TAGS
    past_ids: frozenset[str] = frozenset()  # of the chat's calls, where the model makes ids up
