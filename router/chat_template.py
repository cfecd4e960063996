"""Writes a conversation as the model's prompt, and says what markup to expect back."""

import inspect
import json
from typing import Any, Literal

from splitserve.errors import InvalidRequestError
from splitserve.router.chat_inputs import Chat
from splitserve.router.markup import END_THINK, HERMES, LLAMA3, THINK, CallFormat, Markup

_TOOLS_NOTE = """You can call these tools:
{tools}
To call one, write: {opener}{{"name": its name, "arguments": a JSON object}}{closer}"""
Dicts = list[dict[str, Any]]


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        given = tokenizer.chat_template or ""
        self._source = "".join(given.values()) if isinstance(given, dict) else given
        self._knows_tools = "tools" in self._source
        self._calls = _call_format(self._source) if self._knows_tools else HERMES
        # These would reach transformers itself rather than the template.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters}
        self._reserved |= {"self", "messages", "conversations"}

    def render(self, chat: Chat) -> tuple[str, Markup | None]:
        self._check(chat)
        messages = [message.model_dump(exclude_none=True) for message in chat.messages]
        offered = chat.tools if chat.callable_tools else []
        tools = [t.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for t in offered]
        if not self._knows_tools:
            messages, tools = _as_plain_messages(messages, tools), []
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                tokenize=False,
                add_generation_prompt=True,
                **chat.chat_template_kwargs,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequestError(
                f"messages: the model's chat template refuses them: {error!s:.300}", "messages"
            ) from None
        reasoning, names = self._reasoning(text), frozenset(f.name for f in chat.callable_tools)
        marked = names or reasoning != "none"
        return text, Markup(reasoning, self._calls or HERMES, names) if marked else None

    def _check(self, chat: Chat) -> None:
        if not self._source:
            raise InvalidRequestError(
                "messages: this model has no chat template; send a prompt instead", "messages"
            )
        if chat.callable_tools and not self._calls:
            raise InvalidRequestError(
                "tools: this model writes calls in neither the Hermes nor the Llama 3 format",
                "tools",
            )
        if reserved := min(self._reserved & chat.chat_template_kwargs.keys(), default=None):
            raise InvalidRequestError(
                f"chat_template_kwargs: {reserved} is not a variable that a request may set",
                "chat_template_kwargs",
            )

    def _reasoning(self, prompt: str) -> Literal["none", "possible", "begun"]:
        end = prompt.rstrip()
        if end.endswith(END_THINK) or not (THINK in self._source or END_THINK in self._source):
            return "none"
        return "begun" if end.endswith(THINK) else "possible"


def _call_format(source: str) -> CallFormat | None:
    if HERMES.opener in source:
        return None if "<function=" in source else HERMES  # Qwen3-Coder's calls are XML
    return LLAMA3 if "ipython" in source else None


def _as_plain_messages(messages: Dicts, tools: Dicts) -> Dicts:
    """For a template that would drop tools and calls: spell them out, in the Hermes format."""
    plain = []
    for message in messages:
        parts = [message["content"]] if message["content"] else []
        for call in message.pop("tool_calls", ()):
            written = {key: call["function"].get(key) for key in ("name", "arguments")}
            parts.append(f"{HERMES.opener}\n{_json(written)}\n{HERMES.closer}")
        if message["role"] == "tool":
            message["role"], parts = "user", ["<tool_response>", *parts, "</tool_response>"]
        plain.append(message | {"content": "\n".join(parts)})
    if tools:
        listed = "\n".join(_json(tool["function"]) for tool in tools)
        note = _TOOLS_NOTE.format(tools=listed, opener=HERMES.opener, closer=HERMES.closer)
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, note])})
    return plain


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
