"""Reads the body of a Messages request into a chat and its options."""

import json
import re
from typing import Any, NamedTuple

from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.chat import Chat
from splitserve.core.requests.sampling import StructuredOutputs, parse
from splitserve.router.api.anthropic.blocks import refuse
from splitserve.router.api.anthropic.conversation import Draft, read_conversation
from splitserve.router.api.anthropic.options import MessageOptions, Tool, ToolChoice
from splitserve.router.api.http.bodies import load_object

_TOOL_MODES = {"auto": "auto", "any": "required", "none": "none"}
_EFFORTS = {"xhigh": "high", "max": "high"}  # templates know no more than high
_CHAT_MESSAGE = re.compile(r"messages\[(\d+)\]")


class MessageRequest(NamedTuple):
    chat: Chat
    options: MessageOptions


def read_request(body: bytes, ignored: set[str], *, generates: bool) -> MessageRequest:
    """A request that only counts tokens needs no `max_tokens`, and may end in any way."""
    options = parse(MessageOptions, load_object(body), ignored)
    drafts = read_conversation(options.system, options.messages)
    if drafts and drafts[-1].role == "assistant" and drafts[-1].is_empty:
        drafts.pop()  # a prefill of nothing
    if all(draft.role == "system" for draft in drafts):
        refuse("messages", "it needs a user message that has content")
    if generates:
        _check_can_generate(options, drafts[-1])
    changes: dict[str, Any] = {"stop": options.stop_sequences}
    changes |= {"system": [], "messages": [], "tools": []}  # the options last as long as the reply
    if form := options.output_format or options.output_config.format:
        changes["structured_outputs"] = StructuredOutputs.model_construct(json=form.json_schema)
    return MessageRequest(_chat(drafts, options), options.model_copy(update=changes))


def _check_can_generate(options: MessageOptions, last: Draft) -> None:
    if options.max_tokens is None:
        refuse("max_tokens", "Field required")
    if last.role != "assistant":
        return
    if last.calls:
        refuse(last.place, "a tool_use needs a tool_result in a user message after it")
    if not last.texts:
        refuse(last.place, "a final assistant message is continued, so it needs a text block")
    if options.output_format or options.output_config.format:
        name = options.spelling("structured_outputs")
        refuse(name, "it shapes a whole reply, so the final message cannot be the assistant's")


def _chat(drafts: list[Draft], options: MessageOptions) -> Chat:
    last, thinking = drafts[-1], options.thinking
    thinks = thinking is not None and thinking.type != "disabled"
    values = {
        "messages": [draft.as_message() for draft in drafts],
        "tools": [_function(tool) for tool in options.tools],
        "tool_choice": _tool_choice(options.tool_choice),
        "parallel_tool_calls": not options.tool_choice.disable_parallel_tool_use,
        "chat_template_kwargs": {"enable_thinking": thinks} | options.chat_template_kwargs,
        "continue_final_message": last.role == "assistant" and bool(last.texts) and not last.calls,
    }
    if (effort := options.output_config.effort) and (thinks or thinking is None):
        values["reasoning_effort"] = _EFFORTS.get(effort, effort)
    try:
        return parse(Chat, values)
    except InvalidRequestError as error:  # it names places in the chat, not in the request
        place, _, problem = str(error).partition(": ")
        if found := _CHAT_MESSAGE.match(place):
            place = drafts[int(found[1])].place
        refuse(place.replace(".function", ""), problem)


def _function(tool: Tool) -> dict[str, Any]:
    description = tool.description
    if tool.input_examples:
        examples = [json.dumps(each, ensure_ascii=False) for each in tool.input_examples]
        description = "\n".join([description or "", "Example inputs:", *examples]).lstrip()
    function = {"name": tool.name, "description": description, "parameters": tool.input_schema}
    mark = tool.cache_control.model_dump() if tool.cache_control else None
    return {"function": function | {"strict": tool.strict}, "cache_control": mark}


def _tool_choice(choice: ToolChoice) -> object:
    return _TOOL_MODES.get(choice.type) or {"function": {"name": choice.name}}
