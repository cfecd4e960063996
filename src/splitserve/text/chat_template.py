"""Writes a conversation as the model's prompt, and says what markup to expect back."""

import inspect
from typing import Any

from splitserve.config.chat import ChatSettings
from splitserve.core.errors import InvalidRequestError, StartupError
from splitserve.core.requests.chat import Chat
from splitserve.text import tool_prompt
from splitserve.text.control_tokens import MARK, ControlTokens
from splitserve.text.formats.known import HERMES, THINK_TAGS
from splitserve.text.formats.layout import as_json
from splitserve.text.history import adapt_history
from splitserve.text.markup import Markup, Reasoning
from splitserve.text.template_traits import AS_PART, THOUGHT_KEYS, Dicts, as_parts, read_traits

_TOOL_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}


class ChatTemplate:
    def __init__(self, tokenizer: Any, settings: ChatSettings | None = None) -> None:
        settings = settings or ChatSettings()
        self._tokenizer = tokenizer
        given = tokenizer.chat_template or ""
        self._source = "".join(given.values()) if isinstance(given, dict) else given
        self.control_tokens = ControlTokens(tokenizer.backend_tokenizer, self._source)
        self.traits = read_traits(self._source, self._apply, settings)
        # A model that has no such format never needs it, so any will do.
        self._calls = self.traits.calls or HERMES
        self._thoughts = self.traits.thoughts or THINK_TAGS
        self.markers = self._find_markers()
        self._defaults = settings.default_chat_template_kwargs
        # These would reach transformers itself rather than the template.
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters}
        self._reserved |= {"self", "messages", "conversations"}
        if reserved := min(self._reserved & self._defaults.keys(), default=None):
            raise StartupError(f"default_chat_template_kwargs: {reserved} is not a variable to set")
        self._thinking_switch = (
            "enable_thinking" if "enable_thinking" in self._source else "thinking"
        )

    def render(self, chat: Chat) -> tuple[str, Markup | None]:
        """The text is for `Tokenizer.encode_chat`: the client's part of it is escaped."""
        self._check(chat)
        history = adapt_history([each.for_template() for each in chat.messages], self.traits)
        continued = history[-1] if chat.continue_final_message else None
        messages = [self._escape(message, message is continued) for message in history]
        messages, tools = self._with_tools(messages, chat)
        try:
            text = self._apply(
                [self._as_taken(message) for message in messages],
                tools=tools or None,
                add_generation_prompt=chat.opens_a_reply,
                continue_final_message=chat.continue_final_message,
                **self._variables(chat),
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = f"{error!s:.300}".replace(MARK, "")
            raise InvalidRequestError(
                f"messages: the model's chat template refuses them: {cause}", "messages"
            ) from None
        return text, self._markup(text, chat, history)

    def _apply(self, messages: Dicts, **variables: Any) -> str:
        text: str = self._tokenizer.apply_chat_template(messages, tokenize=False, **variables)
        return text

    def _find_markers(self) -> dict[int, str]:
        """The formats' tokens that a decoder may skip, or that llguidance never takes for text."""
        layouts = f"{self._calls.text} {self._thoughts.text}"
        added = self._tokenizer.backend_tokenizer.get_added_tokens_decoder()
        return {
            token_id: token.content
            for token_id, token in added.items()
            if (token.special or token.content[0] + token.content[-1] == "<>")
            and any(map(str.isalpha, token.content))
            and token.content in layouts
        }

    def _check(self, chat: Chat) -> None:
        if not self._source:
            raise InvalidRequestError(
                "messages: this model has no chat template; send a prompt instead", "messages"
            )
        if chat.callable_tools and not self.traits.calls:
            raise InvalidRequestError(
                "tools: this model's chat template writes calls in no format that the server "
                "knows; if the model has one, start the server with --tool-call-parser",
                "tools",
            )
        if reserved := min(self._reserved & chat.chat_template_kwargs.keys(), default=None):
            raise InvalidRequestError(
                f"chat_template_kwargs: {reserved} is not a variable that a request may set",
                "chat_template_kwargs",
            )

    def _escape(self, message: dict[str, Any], continued: bool) -> dict[str, Any]:
        """Escapes a message, except for the markers around an assistant's thought.

        Those stay if the template takes the thought out, or if the model is to continue it.
        """
        escape, text = self.control_tokens.escape, message["content"]
        opener, closer = self._thoughts.opener, self._thoughts.closer
        is_reply = message["role"] == "assistant" and not self._thoughts.has_channels
        may_parse = is_reply and self.traits.parses_thoughts and not message.keys() & THOUGHT_KEYS
        if (is_reply and continued) or (may_parse and closer in text):
            thought, end, answer = text.partition(closer)
            start = ""
            if thought.lstrip().startswith(opener):
                spacing, _, thought = thought.partition(opener)
                start = escape(spacing) + opener
            text = start + escape(thought) + end + escape(answer)
        else:
            text = escape(text)
        escaped: dict[str, Any] = escape(message | {"content": ""})
        return escaped | {"role": message["role"], "content": text}

    def _with_tools(self, messages: Dicts, chat: Chat) -> tuple[Dicts, Dicts]:
        """The messages, with what the template would drop spelled out, and the tools left to it."""
        traits = self.traits
        tools = [tool.for_template() for tool in chat.tools if chat.callable_tools]
        if traits.needs_whole_tools:
            for function in (tool["function"] for tool in tools):
                function |= {
                    key: _TOOL_DEFAULTS[key] for key in _TOOL_DEFAULTS if key not in function
                }
        tools = self.control_tokens.escape(tools)
        if not traits.writes_calls:
            messages = tool_prompt.with_calls_as_text(messages, self._calls)
        if not (traits.writes_calls or traits.lists_tools):
            messages = tool_prompt.with_results_from_user(messages)
        if tools and not traits.lists_tools:
            return tool_prompt.with_tools_listed(messages, tools, self._calls), []
        return messages, tools

    def _as_taken(self, message: dict[str, Any]) -> dict[str, Any]:
        """With its content and its calls' arguments in the types that the template takes."""
        traits, text = self.traits, message["content"]
        if traits.takes_parts:
            message["content"] = as_parts(text)
        if traits.thought_key == AS_PART and (thought := message.pop(THOUGHT_KEYS[0], None)):
            part = {"type": "thinking", "thinking": thought}
            message["content"] = [part, *(as_parts(text) if text else ())]
        for function in (call["function"] for call in message.get("tool_calls", ())):
            if traits.takes_arguments_as_text and not isinstance(function["arguments"], str):
                function["arguments"] = as_json(function["arguments"])
        return message

    def _variables(self, chat: Chat) -> dict[str, Any]:
        """DeepSeek's and Kimi's templates have another name for `enable_thinking`."""
        variables: dict[str, Any] = {}
        for given in (self._defaults, self.control_tokens.escape(chat.template_variables)):
            if "enable_thinking" in given:
                variables[self._thinking_switch] = given["enable_thinking"]
            variables |= given
        return variables

    def _markup(self, prompt: str, chat: Chat, history: Dicts) -> Markup | None:
        reasoning = self._reasoning(prompt, chat)
        tools = {function.name: function.parameters for function in chat.callable_tools}
        if not tools and reasoning == "none":
            return None
        past = history if self._calls.ids == "short" else []
        ids = frozenset(call["id"] for message in past for call in message.get("tool_calls", ()))
        return Markup(reasoning, self._calls, tools, chat.constrains_calls, self._thoughts, ids)

    def _reasoning(self, prompt: str, chat: Chat) -> Reasoning:
        if not (thoughts := self.traits.thoughts):
            return "none"
        if thoughts.has_channels:
            return "none" if chat.continue_final_message else "possible"
        if chat.continue_final_message and (begun := chat.messages[-1].content.strip()):
            is_open = begun.startswith(thoughts.opener) and thoughts.closer not in begun
            return "begun" if is_open else "none"
        end = prompt.rstrip()
        if end.endswith(thoughts.closer):
            return "none"
        return "begun" if end.endswith(thoughts.opener) else "possible"
