"""Writes items as the chat that a template takes."""

import itertools
from typing import Any

import orjson

from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.chat import MAX_MESSAGES, Chat, Function
from splitserve.core.requests.sampling import check_count, parse
from splitserve.router.api.responses.items import Item, text_of
from splitserve.router.api.responses.requests import ResponseRequest
from splitserve.router.api.responses.tools import CUSTOM_ARGUMENT, function_name

Message = dict[str, Any]
_CALLS = ("function_call", "custom_tool_call")


class NarrowedChat(Chat):
    """The model may call only some of its tools. It is shown all, so the prefix stays cached."""

    allowed: frozenset[str]

    @property
    def callable_tools(self) -> list[Function]:
        return [tool for tool in super().callable_tools if tool.name in self.allowed]

    @property
    def constrains_calls(self) -> bool:
        return True


def chat_of(request: ResponseRequest, messages: list[Message]) -> Chat:
    options, tools = request.options, request.tools
    if not messages:
        raise InvalidRequestError("input is empty; it needs at least 1 item", "input")
    check_count("input", len(messages), MAX_MESSAGES, "messages")
    values = {
        "messages": messages,
        "tools": tools.functions,
        "tool_choice": tools.choice,
        "parallel_tool_calls": options.parallel_tool_calls,
        "reasoning_effort": options.reasoning.effort,
        "chat_template_kwargs": options.chat_template_kwargs,
    }
    if tools.allowed:
        return parse(NarrowedChat, values | {"allowed": tools.allowed})
    return parse(Chat, values)


def messages_of(instructions: str | None, items: list[Item]) -> list[Message]:
    """Many templates take one system message, and only at the start.

    A later one joins the user's turn in its place. Moved to the start, it would change the prefix.
    """
    leading = list(itertools.takewhile(_is_system, items))
    texts = [instructions or "", *(text_of(item["content"]) for item in leading)]
    system = "\n\n".join(filter(None, texts))
    messages = [{"role": "system", "content": system}] if system else []
    called: dict[str, str] = {}  # each call's function, by the call's id
    for role, group in itertools.groupby(items[len(leading) :], _role_of):
        run = list(group)
        if role == "assistant":
            messages.append(_assistant_turn(run, called))
        elif role == "tool":
            messages += [_result(item, called) for item in run]
        else:
            texts = [text_of(item["content"]) for item in run]
            if any(map(_is_system, run)):
                texts = ["\n\n".join(texts)]
            messages += [{"role": "user", "content": text} for text in texts]
    return messages


def without_past_reasoning(items: list[Item]) -> list[Item]:
    """Keeps only the reasoning that came after the user's last message."""
    asked = max((at for at, item in enumerate(items) if item.get("role") == "user"), default=0)
    return [item for item in items[:asked] if item["type"] != "reasoning"] + items[asked:]


def _is_system(item: Item) -> bool:
    return item.get("role") in ("system", "developer")


def _role_of(item: Item) -> str:
    if item["type"] == "message":
        return "assistant" if item["role"] == "assistant" else "user"
    return "tool" if item["type"].endswith("_output") else "assistant"


def _assistant_turn(items: list[Item], called: dict[str, str]) -> Message:
    """The model wrote these as one message, and only as one do they give the same tokens."""
    texts, thoughts, calls = [], [], []
    for item in items:
        if item["type"] in _CALLS:
            name = called[item["call_id"]] = function_name(item["name"], item.get("namespace"))
            function = {"name": name, "arguments": _arguments(item)}
            calls.append({"id": item["call_id"], "type": "function", "function": function})
        elif item["type"] == "reasoning":
            thoughts.append(text_of(item["content"] or item["summary"]))
        else:
            texts.append(text_of(item["content"]))
    message: Message = {"role": "assistant", "content": "\n".join(filter(None, texts))}
    if thought := "\n".join(filter(None, thoughts)):
        message["reasoning_content"] = thought
    if calls:
        message["tool_calls"] = calls
    return message


def _arguments(call: Item) -> str:
    if call["type"] == "function_call":
        return str(call["arguments"])
    return orjson.dumps({CUSTOM_ARGUMENT: call["input"]}).decode()


def _result(item: Item, called: dict[str, str]) -> Message:
    call_id = item["call_id"]
    if call_id not in called:
        raise InvalidRequestError(
            f"input: no call before the {item['type']} has its call_id {call_id!r:.80}; "
            "send the call too, or set previous_response_id",
            "input",
        )
    content = text_of(item["output"])
    return {"role": "tool", "tool_call_id": call_id, "name": called[call_id], "content": content}
