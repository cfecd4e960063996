"""Writes a conversation as the model's prompt, and says what markup to expect back."""

import hashlib
import inspect
import json
import re
from collections import deque
from typing import Any, Literal

from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.chat import Chat
from splitserve.text.control_tokens import MARK, ControlTokens
from splitserve.text.markup import (
    ARGS,
    END_RESULT,
    END_THINK,
    HERMES,
    LLAMA3,
    MISTRAL_ID_CHARS,
    MISTRAL_LIST,
    MISTRAL_NAMED,
    RESULT,
    SMOLLM2,
    THINK,
    CallFormat,
    Markup,
)

Dicts = list[dict[str, Any]]
_TOOLS_NOTE = """You can call functions to answer the user. You have access to the following tools:
<tools>{tools}</tools>

To call tools, reply in this format, with no other text:
<tool_call>[{{"name": "func_name", "arguments": {{"argument": "value"}}}}]</tool_call>
When you are given a tool's result, answer the user in plain words. \
If no tool is needed, answer directly."""
_MISTRAL_ID = re.compile(rf"[A-Za-z0-9]{{{MISTRAL_ID_CHARS}}}")
_THOUGHT_KEYS = {"reasoning_content", "reasoning", "thinking"}  # with one, content is not parsed
_GREETING = "Is this text shown"
_PARSES_THOUGHTS = re.compile(rf"""(?:split|partition|find)\(\s*['"]{END_THINK}""")


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        given = tokenizer.chat_template or ""
        self._source = "".join(given.values()) if isinstance(given, dict) else given
        self.control_tokens = ControlTokens(tokenizer.backend_tokenizer, self._source)
        self._knows_tools = knows_tools(self._source)
        self._calls = call_format(self._source)
        self._takes_parts = self._shows(_as_parts(_GREETING)) and not self._shows(_GREETING)
        self._takes_one_call = self._calls == LLAMA3 and not self._writes_two_calls()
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
            messages = _as_plain_messages(messages, tools)
            tools = []
        if self._takes_parts:
            messages = [each | {"content": _as_parts(each["content"])} for each in messages]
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
            _set_mistral_ids(messages)
        if self._takes_one_call:
            messages = _one_call_a_turn(messages)
        continued = messages[-1] if chat.continue_final_message else None
        return [self._escape(message, message is continued) for message in messages]

    def _escape(self, message: dict[str, Any], continued: bool) -> dict[str, Any]:
        """Escapes a message, except for the markers around an assistant's thought.

        Those stay if the template takes the thought out, or if the model is to continue it.
        """
        escape = self.control_tokens.escape
        text = message["content"]
        parsed = self._parses_thoughts and END_THINK in text and not message.keys() & _THOUGHT_KEYS
        if message["role"] == "assistant" and (parsed or continued):
            thought, end, answer = text.partition(END_THINK)
            start = ""
            if thought.lstrip().startswith(THINK):
                spacing, _, thought = thought.partition(THINK)
                start = escape(spacing) + THINK
            text = start + escape(thought) + end + escape(answer)
        else:
            text = escape(text)
        escaped: dict[str, Any] = escape(message | {"content": ""})
        return escaped | {"role": message["role"], "content": text}

    def _reasoning(self, prompt: str, chat: Chat) -> Literal["none", "possible", "begun"]:
        if not (THINK in self._source or END_THINK in self._source):
            return "none"
        if chat.continue_final_message and (begun := chat.messages[-1].content.strip()):
            return "begun" if begun.startswith(THINK) and END_THINK not in begun else "none"
        end = prompt.rstrip()
        if end.endswith(END_THINK):
            return "none"
        return "begun" if end.endswith(THINK) else "possible"

    def _shows(self, content: str | Dicts) -> bool:
        """A multimodal model's template may drop, or fail on, content that is not in parts."""
        messages = [{"role": "user", "content": content}]
        try:
            return _GREETING in self._tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception:
            return False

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


def knows_tools(source: str) -> bool:
    return "tools" in source


def call_format(source: str) -> CallFormat | None:
    """Of a template. One that knows no tools has them spelled out, in SmolLM2's format."""
    if not knows_tools(source):
        return SMOLLM2
    if HERMES.opener in source:
        is_xml = "<function=" in source or "<arg_key>" in source  # Qwen3-Coder's calls, and GLM's
        return None if is_xml else HERMES
    if MISTRAL_LIST.opener in source:
        return MISTRAL_NAMED if ARGS in source else MISTRAL_LIST
    return LLAMA3 if "ipython" in source else None


def _as_parts(text: str) -> Dicts:
    return [{"type": "text", "text": text}]


def _as_plain_messages(messages: Dicts, tools: Dicts) -> Dicts:
    """For a template that would drop tools and calls: spell them out, in SmolLM2's format."""
    plain = []
    for message in messages:
        parts = [message["content"]] if message["content"] else []
        if calls := message.pop("tool_calls", ()):
            written = [
                {key: c["function"].get(key) for key in ("name", "arguments")} for c in calls
            ]
            parts.append(f"{SMOLLM2.opener}{_json(written)}{SMOLLM2.closer}")
        if message["role"] == "tool":
            message["role"] = "user"
            parts = [RESULT, *parts, END_RESULT]
        plain.append(message | {"content": "\n".join(parts)})
    if tools:
        note = _TOOLS_NOTE.format(tools=_json(tools))
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, note])})
    return plain


def _set_mistral_ids(messages: Dicts) -> None:
    """Gives every call and result an id of the form that Mistral's templates demand.

    An id is always rewritten the same way, so that the next turn finds this one's prefix cached.
    A result without an id answers the first call of its turn that had none.
    """
    unanswered = deque[str]()
    for turn, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            unanswered.clear()
            for place, call in enumerate(calls):
                given = call.get("id")
                call["id"] = _mistral_id(given or (turn, place))
                if not given:
                    unanswered.append(call["id"])
        elif message["role"] == "tool":
            given = message.get("tool_call_id")
            if not given:
                given = unanswered.popleft() if unanswered else turn
            message["tool_call_id"] = _mistral_id(given)


def _one_call_a_turn(messages: Dicts) -> Dicts:
    """Makes a message with several calls several messages, each followed by its result."""
    split = []
    waiting = deque(messages)
    while waiting:
        message = waiting.popleft()
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            split.append(message)
            continue
        results = []
        while waiting and waiting[0]["role"] == "tool":
            results.append(waiting.popleft())
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        turns = [[{"role": message["role"], "content": "", "tool_calls": [c]}] for c in calls]
        turns[0][0] = message | {"tool_calls": calls[:1]}
        for order, result in enumerate(results):
            in_order = min(order, len(calls) - 1)
            by_id = places.get(str(result.get("tool_call_id")), in_order)
            turns[by_id if len(places) == len(calls) else in_order].append(result)
        split += [each for turn in turns for each in turn]
    return split


def _mistral_id(given: object) -> str:
    if isinstance(given, str) and _MISTRAL_ID.fullmatch(given):
        return given
    return hashlib.sha256(str(given).encode()).hexdigest()[:MISTRAL_ID_CHARS]


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
