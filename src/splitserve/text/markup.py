"""How models mark their reasoning and their tool calls."""

from dataclasses import dataclass
from typing import Literal

THINK, END_THINK = "<think>", "</think>"
RESULT, END_RESULT = "<tool_response>", "</tool_response>"
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write this special token before a call
CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"
MISTRAL_ID_CHARS = 9  # letters and digits: its templates refuse any other id


@dataclass(frozen=True)
class CallFormat:
    """With no opener, a call begins the answer. `{...}` below is `{"name": ..., arguments_key: }`.

    object: opener {...} closer, for each call
    list:   opener [{...}, {...}]
    named:  opener name [ARGS] arguments, for each call; [CALL_ID] and an id may follow the name
    """

    opener: str
    closer: str
    arguments_key: str
    layout: Literal["object", "list", "named"] = "object"

    @property
    def is_mistral(self) -> bool:
        return self.layout != "object"


HERMES = CallFormat("<tool_call>", "</tool_call>", "arguments")  # Qwen's too
LLAMA3 = CallFormat("", ";", "parameters")
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", "", "arguments", "list")
MISTRAL_NAMED = CallFormat("[TOOL_CALLS]", "", "arguments", "named")
MARKERS = (THINK, END_THINK, HERMES.opener, HERMES.closer, MISTRAL_LIST.opener, CALL_ID, ARGS)


@dataclass(frozen=True, slots=True)
class Markup:
    """What one request's answers may hold beside plain text."""

    reasoning: Literal["none", "possible", "begun"]  # begun by the prompt
    calls: CallFormat
    tool_names: frozenset[str]
    constrained: bool = False  # a grammar holds the calls, and starts only after the reasoning
