"""What must be equal in two runs of a request. Ids, times, routes and chunking may differ."""

from collections import defaultdict
from dataclasses import asdict
from typing import Any

from splitserve.client import Completion

Answer = dict[str, Any]
_IDS = ("id", "item_id", "call_id")
_JOINED = ("text", "content", "reasoning_content", "arguments", "delta", "partial_json", "name")
_VARYING = (
    *("created", "created_at", "completed_at", "route", "sequence_number"),
    *("prompt_tokens_details", "input_tokens_details"),
)
_INPUT_TOKENS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


def of_completion(reply: Completion) -> Answer:
    answer = {f"choice {i}": _plain(asdict(choice)) for i, choice in enumerate(reply.choices)}
    return answer | {"usage": (reply.usage.prompt_tokens, reply.usage.completion_tokens)}


def of_events(events: list[dict[str, Any]]) -> Answer:
    """Joins the pieces of each choice, block or item, and lists every other event in order.

    So an event that was repeated or skipped changes the answer, and so does a second id.
    """
    answer: Answer = defaultdict(list)
    ids: set[str] = set()
    for event in events:
        kind, plain = event.get("type", ""), _plain(event, ids)
        if not kind:
            for choice in plain["choices"]:
                _join(answer, f"choice {choice['index']}", choice)
            answer["usage"] += [plain["usage"]] if plain.get("usage") else []
        elif kind.endswith(("_delta", ".delta")) and kind != "message_delta":
            _join(answer, f"{kind} {event.get('index', event.get('output_index'))}", plain)
        else:
            answer["events"].append(plain)
    numbers = [event["sequence_number"] for event in events if "sequence_number" in event]
    return {**answer, "ids": len(ids), "is in order": numbers == list(range(len(numbers)))}


def _join(answer: Answer, path: str, value: Any) -> None:
    if isinstance(value, dict):
        for name, each in value.items():
            if name in _JOINED and isinstance(each, str):
                answer[f"{path}.{name}"] += each
            elif name not in ("index", "type", "output_index", "content_index"):
                _join(answer, f"{path}.{name}", each)
    elif path.endswith(".tool_calls"):
        for call in value:
            _join(answer, f"{path} {call['index']}", call)
    elif value is not None:
        answer[path] += value if isinstance(value, list) else [value]


def _plain(value: Any, ids: set[str] | None = None) -> Any:
    """Without what varies. The ids that it had are added to `ids`."""
    if isinstance(value, list):
        return [_plain(each, ids) for each in value]
    if not isinstance(value, dict):
        return value
    if ids is not None:
        ids.update(value[name] for name in _IDS if value.get(name))
    plain = {k: _plain(v, ids) for k, v in value.items() if k not in _IDS and k not in _VARYING}
    if "cache_read_input_tokens" in plain:  # how these divide the prompt depends on the cache
        plain["input_tokens"] = sum(plain.pop(name, 0) or 0 for name in _INPUT_TOKENS)
        plain.pop("cache_creation", None)
    return plain
