"""Turns a system prompt and Anthropic's messages into the messages of a `Chat`."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from splitserve.core.requests.sampling import CacheControl
from splitserve.router.api.anthropic.blocks import (
    KINDS_OF,
    Content,
    Role,
    Thinking,
    ToolResult,
    ToolUse,
    parse_at,
    read_blocks,
)

# Claude Code begins its system prompt with this line, which differs in each request.
_BILLING = "x-anthropic-billing-header"
_BILLING_LINE = re.compile(rf"^{_BILLING}.*\n?", re.MULTILINE)


class _Turn(BaseModel):
    model_config = ConfigDict(extra="ignore", strict=True, frozen=True)
    role: Role
    content: Content
    clear_at: Literal["next_user_message", "never"] | None = None


@dataclass(slots=True)
class Draft:
    """A chat message that blocks are still being added to."""

    role: str
    place: str  # where it begins in the request
    tool_call_id: str | None = None
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolUse] = field(default_factory=list)
    marks: list[CacheControl] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.texts or self.thoughts or self.calls)

    def as_message(self) -> dict[str, Any]:
        # An assistant's blocks are pieces of one answer, which must read as the model wrote it.
        gap = "" if self.role == "assistant" else "\n"
        message: dict[str, Any] = {"role": self.role, "content": gap.join(self.texts)}
        if self.thoughts:
            message["reasoning_content"] = "".join(self.thoughts)
        if self.calls:
            message["tool_calls"] = [_as_call(call) for call in self.calls]
        if self.tool_call_id is not None:
            message["tool_call_id"] = self.tool_call_id
        if self.marks:
            message["cache_control"] = max(self.marks, key=lambda mark: mark.keep_s).model_dump()
        return message


def read_conversation(system: list[Any], messages: list[Any]) -> list[Draft]:
    """Messages of one role in a row are one turn.

    A system message after the start is shown as the user's. Many templates refuse it there, and
    moving it to the start would change the prefix of every later turn.
    """
    drafts: list[Draft] = []
    _add(drafts, "system", "system", system)
    turns = [parse_at(f"messages[{i}]", _Turn, value) for i, value in enumerate(messages)]
    last_user = max((i for i, turn in enumerate(turns) if turn.role == "user"), default=-1)
    for index, turn in enumerate(turns):
        is_cleared = turn.clear_at == "next_user_message" and index < last_user
        if not (turn.role == "system" and is_cleared):
            _add(drafts, f"messages[{index}].content", turn.role, turn.content)
    return drafts


def _add(drafts: list[Draft], place: str, role: Role, content: list[Any]) -> None:
    shown_role = role
    if role == "system" and drafts and drafts[-1].role != "system":
        shown_role = "user"
    is_after_reply = bool(drafts) and drafts[-1].role == "assistant"
    if role == "assistant" or (role == "user" and is_after_reply and not content):
        # An empty message is a turn too.
        _last_draft(drafts, role, place)
    for block, text, marks in read_blocks(place, content, KINDS_OF[role]):
        if role == "system":
            text = _BILLING_LINE.sub("", text) if _BILLING in text else text
            if not text:  # or the template would leave out its default system prompt
                continue
        if isinstance(block, ToolResult):
            # A result follows its call, even if the user's text came between them.
            at = len(drafts) - bool(drafts and drafts[-1].role == "user")
            drafts.insert(at, Draft("tool", place, block.tool_use_id, [text], marks=marks))
            continue
        draft = _last_draft(drafts, shown_role, place)
        draft.marks += marks
        if isinstance(block, ToolUse):
            draft.calls.append(block)
        elif text:
            (draft.thoughts if isinstance(block, Thinking) else draft.texts).append(text)


def _last_draft(drafts: list[Draft], role: str, place: str) -> Draft:
    if not drafts or drafts[-1].role != role:
        drafts.append(Draft(role, place))
    return drafts[-1]


def _as_call(call: ToolUse) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.input}
    return {"id": call.id, "type": "function", "function": function}
