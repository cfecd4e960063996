"""Writes a conversation as the model's prompt, and says what markup to expect back."""

import inspect
import re
from typing import Any, Literal

from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.chat import Chat
from splitserve.text.chat_history import (
    Dicts,
    as_plain_messages,
    one_call_a_turn,
    set_mistral_ids,
)
from splitserve.text.control_tokens import MARK, ControlTokens
from splitserve.text.markup import (
    ARGS,
    END_THINK,
    HERMES,
    LLAMA3,
    MISTRAL_LIST,
    MISTRAL_NAMED,
    THINK,
    CallFormat,
    Markup,
)

_THOUGHT_KEYS = {"reasoning_content", "reasoning", "thinking"}  # with one, content is not parsed
_PARSES_THOUGHTS = re.compile(rf"""(?:split|partition|find)\(\s*['"]{END_THINK}""")


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        given = tokenizer.chat_template or ""
        self._source = "".join(given.values()) if isinstance(given, dict) else given
        self.control_tokens = ControlTokens(tokenizer.backend_tokenizer, self._source)
        self._knows_tools = "tools" in self._source
        self._calls = _call_format(self._source) if self._knows_tools else HERMES
        self._one_call_a_turn = self._calls == LLAMA3 and not self._writes_two_calls()
        self._parses_thoughts = bool(_PARSES_THOUGHTS.search(self._source))
        # These would reach transformers itself rather than the template.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters}
        self._reserved |= {"self", "messages", "conversations"}

    def render(self, chat: Chat) -> tuple[str, Markup | None]:
        """The text is for `Tokenizer.encode_chat`: the client's part of it is escaped."""
        self._check(chat)
        escape = self.control_tokens.escape
        messages = self._messages(chat)
        tools = escape([tool.for_template() for tool in chat.tools if chat.callable_tools])
        if not self._knows_tools:
            messages, tools = as_plain_messages(messages, tools), []
        variables = escape(chat.template_variables)
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                tokenize=False,
                add_generation_prompt=chat.opens_a_reply,
                continue_final_message=chat.continue_final_message,
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = f"{error!s:.300}".replace(MARK, "")
            raise InvalidRequestError(
                f"messages: the model's chat template refuses them: {cause}", "messages"
            ) from None
        reasoning = self._reasoning(text, chat)
        names = frozenset(function.name for function in chat.callable_tools)
        if not names and reasoning == "none":
            return text, None
        return text, Markup(reasoning, self._calls or HERMES, names, chat.constrains_calls)

    def _check(self, chat: Chat) -> None:
        if not self._source:
            raise InvalidRequestError(
                "messages: this model has no chat template; send a prompt instead", "messages"
            )
        if chat.callable_tools and not self._calls:
            raise InvalidRequestError(
                "tools: this model writes calls in none of the Hermes, Llama 3 and Mistral formats",
                "tools",
            )
        if reserved := min(self._reserved & chat.chat_template_kwargs.keys(), default=None):
            raise InvalidRequestError(
                f"chat_template_kwargs: {reserved} is not a variable that a request may set",
                "chat_template_kwargs",
            )

    def _messages(self, chat: Chat) -> Dicts:
        messages = [message.for_template() for message in chat.messages]
        if self._calls and self._calls.is_mistral:
            set_mistral_ids(messages)
        if self._one_call_a_turn:
            messages = one_call_a_turn(messages)
        continued = messages[-1] if chat.continue_final_message else None
        return [self._escape(message, message is continued) for message in messages]

    def _escape(self, message: dict[str, Any], continued: bool) -> dict[str, Any]:
        """An assistant's text keeps the markers of its one thought, where they have a use.

        That is if the template takes the thought out of it, or if the model is to go on with it.
        """
        escape, role, text = self.control_tokens.escape, message["role"], message["content"]
        parsed = self._parses_thoughts and END_THINK in text and not message.keys() & _THOUGHT_KEYS
        parts = [text]  # text and markers by turns
        if role == "assistant" and (parsed or continued):
            parts = [*text.partition(END_THINK)]
            if parts[0].lstrip().startswith(THINK):
                parts[:1] = parts[0].partition(THINK)
        parts[::2] = map(escape, parts[::2])
        own: dict[str, Any] = escape(message | {"content": ""})
        return own | {"role": role, "content": "".join(parts)}

    def _reasoning(self, prompt: str, chat: Chat) -> Literal["none", "possible", "begun"]:
        if not (THINK in self._source or END_THINK in self._source):
            return "none"
        if chat.continue_final_message and (begun := chat.messages[-1].content.strip()):
            return "begun" if begun.startswith(THINK) and END_THINK not in begun else "none"
        end = prompt.rstrip()
        if end.endswith(END_THINK):
            return "none"
        return "begun" if end.endswith(THINK) else "possible"

    def _writes_two_calls(self) -> bool:
        """Llama 3's own template refuses two in a message; those made from it may not."""
        calls = [
            {"id": name, "type": "function", "function": {"name": name, "arguments": {name: 1}}}
            for name in ("first_call", "second_call")
        ]
        messages = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "", "tool_calls": calls},
        ]
        try:
            return "second_call" in self._tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:
            return False


def _call_format(source: str) -> CallFormat | None:
    if HERMES.opener in source:
        is_xml = "<function=" in source or "<arg_key>" in source  # Qwen3-Coder's calls, and GLM's
        return None if is_xml else HERMES
    if MISTRAL_LIST.opener in source:
        return MISTRAL_NAMED if ARGS in source else MISTRAL_LIST
    return LLAMA3 if "ipython" in source else None
