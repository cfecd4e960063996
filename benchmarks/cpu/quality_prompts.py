"""Prints prompts for `splitserve quality`: chats, code and documents of up to about 2,000 tokens.

The long ones are cut from the documentation and the source that come with Python, so they are the
same wherever its version is.
"""

import argparse
import heapq
import inspect
import json
import shlex
import textwrap
from collections.abc import Iterator
from pydoc_data.topics import topics

from benchmarks.cpu.texts import EDITS, QUESTIONS, STORIES

_TOPICS = ["exceptions", "naming", "try", "function", "import", "calls", "comparisons"]
_TOPICS += ["assignment", "formatstrings", "attribute-access", "customization", "types"]
_TASKS = ("Summarise this text.", "List its main points.", "Explain this to a beginner.")
_CHARS = (500, 1400, 2400, 3000, 5000, 7400)


def prompts() -> Iterator[object]:
    for text in (*QUESTIONS, *STORIES, *EDITS):
        yield _chat(text)
    for number, topic in enumerate(_TOPICS):
        text = _start(topics[topic], _CHARS[number // 2])
        yield _chat(f"{text}\n\n{_TASKS[number % len(_TASKS)]}")
    for number, chars in enumerate(_CHARS):
        code = _start(inspect.getsource((heapq, shlex, textwrap, argparse)[number % 4]), chars)
        yield _chat(f"```python\n{code}\n```\n\nWhat does this code do?") if number % 2 else code
        yield _start(topics[_TOPICS[-1 - number]][-chars - 400 :], chars)


def _chat(text: str) -> object:
    return {"messages": [{"role": "user", "content": text}]}


def _start(text: str, chars: int) -> str:
    return text[:chars].rpartition("\n")[0].rstrip()


if __name__ == "__main__":
    for prompt in prompts():
        print(json.dumps(prompt))
