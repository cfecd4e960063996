"""What the driver is asked to send."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Message = Mapping[str, str]
Prompt = Sequence[int] | Sequence[Message]


@dataclass(frozen=True, slots=True)
class Turn:
    """The user's next message, sent `think_s` after the reply before it has ended."""

    think_s: float
    text: str
    output_tokens: int


@dataclass(frozen=True, slots=True)
class PlannedRequest:
    send_s: float  # from the start of the run; fixed concurrency ignores it
    prompt: Prompt
    output_tokens: int
    tenant: int = 0
    label: str = "request"
    choices: int = 1
    next_turns: tuple[Turn, ...] = ()  # only after a prompt of messages
    clipped: bool = False  # shortened to fit the server's context

    @property
    def is_chat(self) -> bool:
        return bool(self.prompt) and isinstance(self.prompt[0], Mapping)
