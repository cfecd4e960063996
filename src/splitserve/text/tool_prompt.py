"""Spells out tools, calls and results, for a template that would drop them.

The wording was tried on SmolLM2-1.7B-Instruct. With tags around a result, that model goes on to
write results of its own instead of calls.
"""

import itertools
from typing import Any

from splitserve.text.formats.layout import CallFormat, as_json
from splitserve.text.template_traits import Dicts

_NOTE = """You can call functions to answer the user. You have access to the following tools:
<tools>{tools}</tools>

To call tools, reply in this format, with no other text:
{example}
When you are given a tool's result, answer the user in plain words. \
If no tool is needed, answer directly."""
_EXAMPLE = {
    "id": "a1b2c3d4e",
    "function": {"name": "func_name", "arguments": {"argument": "value"}},
}
_RESULT = "The tool returned:\n"


def with_tools_listed(messages: Dicts, tools: Dicts, calls: CallFormat) -> Dicts:
    listed = as_json([_type_first(tool) for tool in tools])
    note = _NOTE.format(tools=listed, example=calls.write([_EXAMPLE]).strip())
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{note}"}, *messages[1:]]
    return [{"role": "system", "content": note}, *messages]


def with_calls_as_text(messages: Dicts, calls: CallFormat) -> Dicts:
    for message in messages:
        if made := message.pop("tool_calls", ()):
            parts = (message["content"], calls.write(made).lstrip("\n"))
            message["content"] = "\n".join(filter(None, parts))
    return messages


def with_results_from_user(messages: Dicts) -> Dicts:
    """Those of one turn share a message, since some templates need the roles to alternate."""
    plain: Dicts = []
    for is_result, group in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        if is_result:
            text = "\n\n".join(_RESULT + result["content"] for result in group)
            plain.append({"role": "user", "content": text})
        else:
            plain += group
    return plain


def _type_first(tool: dict[str, Any]) -> dict[str, Any]:
    """LangChain's schemas begin with `properties`, which the model then copies into its call."""
    function = tool["function"]
    if "type" not in (schema := function.get("parameters", {})):
        return tool
    return tool | {"function": function | {"parameters": {"type": schema["type"]} | schema}}
