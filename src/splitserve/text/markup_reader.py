"""Splits an answer's text into reasoning, content and tool calls, however it is cut into chunks."""

import string
from collections.abc import Callable

from splitserve.core.outputs import Chunk
from splitserve.text.detokenizer import start_of_partial
from splitserve.text.formats import channels
from splitserve.text.formats.arguments import ArgumentReader, JsonArguments, KeyedArguments
from splitserve.text.formats.call_heads import CallHead, heads_of
from splitserve.text.formats.whole_calls import ParsedCall, is_json, parse_call
from splitserve.text.markup import Markup
from splitserve.text.reported_calls import ReportedCalls

# A state moves text into the chunk and returns the next state, or None to wait for more text.
State = Callable[[Chunk], "State | None"]
# A state reads the waiting text from its start. So a long one is read again only when it has grown
# by one part in this many, which keeps the work linear.
_GROWTH_PARTS = 128
_MAX_REREADS = 8  # of text that was held as one call, was none, and has another opener in it


class MarkupReader:
    """A state machine, whose states are the methods from `_at_start` to `_after_call`.

        start -> thought -> answer -> content -> opener -> head -> arguments -> after the call
        with channels: header -> thought, content or arguments -> header

    A call may also begin inside a thought, and then the thought goes on after it. What only looked
    like a call stays text. The spacing around markers is dropped, and so is markup that
    `max_tokens` cut short.
    """

    def __init__(self, markup: Markup, answer_id: str = "") -> None:
        """The calls' ids follow from `answer_id`, so a resumed answer has the same ones."""
        self._markup = markup
        self._thoughts = markup.thoughts
        self._heads = heads_of(markup.calls)
        self._opener = markup.calls.opener if markup.tools else ""
        self._calls = ReportedCalls(markup, answer_id)
        self._pending = ""  # text that is not yet known to be reasoning, content or a call
        self._due_length = 0  # of `_pending`, at which it is read again
        self._thinking = markup.reasoning != "none"
        self._trim = "\n" if markup.reasoning == "begun" else ""  # dropped from a section's start
        self._lead = ""  # the opener and its spacing, which are text after all if no call follows
        self._arguments: ArgumentReader = JsonArguments()
        self._held = CallHead("", "", 0)  # a call that waits, and how far `_pending` has been read
        self._held_json = ""
        self._rereads = 0
        start = self._in_header if self._thoughts.has_channels else self._at_start
        states = {"none": self._at_answer, "possible": start, "begun": self._in_thought}
        self._state: State = states[markup.reasoning]

    def read(self, chunk: Chunk) -> None:
        """Replace the chunk's text with what it turns out to be."""
        for token in self._markup.calls.ignored_tokens:
            chunk.text = chunk.text.replace(token, "")
        self._pending += chunk.text
        chunk.text = ""
        if len(self._pending) < self._due_length and not chunk.finish_reason:
            return
        while following := self._state(chunk):
            self._state = following
        self._due_length = len(self._pending) + len(self._pending) // _GROWTH_PARTS
        is_cut = self._state == self._in_arguments
        if self._calls.count and chunk.finish_reason == "stop" and not is_cut:
            chunk.finish_reason = "tool_calls"

    def _at_start(self, chunk: Chunk) -> State | None:
        text, opener = self._pending.lstrip(), self._thoughts.opener
        if text.startswith(opener):
            self._pending = text.removeprefix(opener)
            self._trim = "\n"
            return self._in_thought
        if opener.startswith(text) and (chunk.finish_reason is None or self._is_cut(text, chunk)):
            return None
        self._thinking = False
        return self._at_answer

    def _in_header(self, chunk: Chunk) -> State | None:
        header = channels.read_header(self._pending, self._markup.tools)
        if not header:
            if channels.may_be_header(self._pending) and chunk.finish_reason != "stop":
                return None
            header = channels.read_broken_header(self._pending)
            self._trim = string.whitespace if header.end else self._trim
        self._thinking = header.is_thought
        self._pending = self._pending[header.end :]
        if header.tool:
            return self._begin_arguments(chunk, CallHead(header.tool, "", 0))
        return self._in_thought if header.is_thought else self._in_content

    def _in_thought(self, chunk: Chunk) -> State | None:
        """A model may call a tool without ending its thought. Under a grammar, that is a draft."""
        opener = "" if self._markup.constrained else self._opener
        text, found = self._take_until(chunk, self._thoughts.closer, opener)
        chunk.reasoning_content += text
        if found != self._thoughts.closer:
            return self._after_opener if found else None
        if self._thoughts.has_channels:
            return self._in_header
        self._thinking = False
        self._trim = "\n"
        return self._at_answer

    def _at_answer(self, chunk: Chunk) -> State | None:
        """Calls that have no opener can only begin the answer."""
        if self._opener or not self._markup.tools or self._thoughts.has_channels:
            return self._in_content
        bracket, text = self._markup.calls.before, self._pending.lstrip()
        if not (text or chunk.finish_reason):
            return None
        if bracket and text.startswith(bracket):
            self._lead = ""
            return self._after_opener
        return self._in_content if bracket and not self._calls.count else self._begin_call(lead="")

    def _in_content(self, chunk: Chunk) -> State | None:
        ends = channels.MESSAGE_ENDS if self._thoughts.has_channels else ()
        text, found = self._take_until(chunk, self._opener, *ends)
        chunk.text += text
        if not found:
            return None
        return self._in_header if found in ends else self._after_opener

    def _after_opener(self, chunk: Chunk) -> State | None:
        """One opener may stand before a list of calls."""
        text = self._pending.lstrip()
        if not text:
            return self._keep_as_text(chunk) if chunk.finish_reason == "stop" else None
        if text.startswith("["):
            self._lead += self._pending.removesuffix(text) + "["
            self._pending = text[1:]
        return self._begin_call(self._lead)

    def _in_head(self, chunk: Chunk) -> State | None:
        """Arguments stream once the name is known. A call that may not be one waits for its end."""
        text, is_final = self._call_text(chunk)
        head = self._heads.match(text)
        is_expected = bool(self._opener or self._calls.count)
        is_certain = head and head.is_certain(self._markup.tools, is_expected)
        if head and is_certain and not (self._thinking or self._calls.has_any_in_thought):
            return self._begin_arguments(chunk, head)
        may_grow = not head and self._heads.may_match(text)
        if may_grow and (not is_final or self._is_cut_call(chunk)):
            return None
        if self._rereads >= _MAX_REREADS:
            return self._keep_as_text(chunk)
        if self._heads.may_be_object(text):
            self._held, self._held_json, self._arguments = CallHead("", "", 0), "", JsonArguments()
            return self._in_held_call
        if head and is_certain:
            self._held, self._held_json = head, ""
            self._arguments = self._argument_reader(head.name)
            return self._in_held_call
        return self._keep_as_text(chunk)

    def _in_held_call(self, chunk: Chunk) -> State | None:
        """If its name is not known, the whole call is one JSON object."""
        text, is_final = self._call_text(chunk)
        name, _, end = self._held
        has_stopped = chunk.finish_reason == "stop" or len(text) < len(self._pending)
        piece, used = self._arguments.read(text[end:], has_stopped)
        self._held = self._held._replace(end=end + used)
        self._held_json += piece
        if not self._arguments.ended:
            if not is_final or self._is_cut_call(chunk):
                return None
            call = None
        elif name:
            call = ParsedCall(name, self._held_json) if is_json(self._held_json) else None
        else:
            call = parse_call(self._held_json, self._markup.tools, bool(self._opener))
        if not call:
            self._rereads += self._opener in text[: end + used]
            return self._keep_as_text(chunk)
        self._calls.add_whole(chunk, call, self._held.id, self._thinking)
        self._pending = self._pending[end + used :]
        return self._after_call

    def _in_arguments(self, chunk: Chunk) -> State | None:
        piece, used = self._arguments.read(self._pending, chunk.finish_reason == "stop")
        self._pending = self._pending[used:]
        self._calls.extend(chunk, piece)
        if not self._arguments.ended:
            return None
        return self._after_arguments if self._heads.takes_objects else self._after_call

    def _after_arguments(self, _: Chunk) -> State | None:
        rest = self._pending.lstrip(string.whitespace + ",")
        if not rest:
            return None
        if rest.startswith('"') and self._pending.lstrip().startswith(","):
            self._pending, self._arguments = "{" + rest, JsonArguments()
            return self._in_other_keys
        return self._after_call

    def _in_other_keys(self, _: Chunk) -> State | None:
        """Skips the keys that follow the arguments, such as Mistral's id."""
        self._pending = self._pending[self._arguments.read(self._pending)[1] :]
        return self._after_call if self._arguments.ended else None

    def _after_call(self, _: Chunk) -> State | None:
        text, endings = self._pending.lstrip(self._heads.filler), self._heads.endings
        ending = next((marker for marker in endings if text.startswith(marker)), "")
        if not text or (not ending and any(marker.startswith(text) for marker in endings)):
            return None
        self._pending = text.removeprefix(ending)
        self._trim = string.whitespace
        if ending and ending != endings[-1]:
            return self._after_call
        shares_opener = self._opener and not self._markup.calls.repeats_opener
        if not ending and (shares_opener or (self._heads.takes_objects and text[0] == "{")):
            return self._begin_call(lead="")
        return self._in_thought if self._thinking else self._at_answer

    def _begin_call(self, lead: str) -> State:
        self._lead = lead
        return self._in_head

    def _begin_arguments(self, chunk: Chunk, head: CallHead) -> State:
        self._calls.add(chunk, head.name, head.id)
        self._pending = self._pending[head.end :]
        self._arguments = self._argument_reader(head.name)
        return self._in_arguments

    def _argument_reader(self, name: str) -> ArgumentReader:
        markup = self._markup
        if not markup.calls.arguments:
            return JsonArguments()
        return KeyedArguments(markup.calls, markup.tools.get(name), markup.constrained)

    def _call_text(self, chunk: Chunk) -> tuple[str, bool]:
        """And whether no more will come: what began like a call ends with the thought, at last."""
        text, closer = self._pending, ""
        if self._thinking:
            text, closer, _ = text.partition(self._thoughts.closer)
        return text, bool(closer or chunk.finish_reason)

    def _keep_as_text(self, chunk: Chunk) -> State:
        lead = self._lead
        if not self._markup.calls.opener_is_text:
            lead = lead.replace(self._opener, "")
        if lead:
            self._trim = ""
        if self._thinking:
            chunk.reasoning_content += lead
            return self._in_thought
        chunk.text += lead
        return self._in_content

    def _is_cut(self, partial_marker: str, chunk: Chunk) -> bool:
        """Whether `max_tokens` cut a marker short. A lone bracket is text, but for a grammar's."""
        shortest = 1 if self._markup.constrained else 2
        return chunk.finish_reason == "length" and len(partial_marker) >= shortest

    def _is_cut_call(self, chunk: Chunk) -> bool:
        """Whether the open call at the answer's end is markup that `max_tokens` cut short."""
        if self._thinking or chunk.finish_reason != "length":
            return False
        if self._opener or self._calls.count:
            return True
        is_head = self._heads.match(self._pending) or self._heads.may_call(
            self._pending, self._markup.tools
        )
        return bool(is_head) and self._is_cut((self._lead + self._pending).strip(), chunk)

    def _take_until(self, chunk: Chunk, *markers: str) -> tuple[str, str]:
        """The text that is certain to come before any marker, and the marker if one was reached."""
        text = self._pending.lstrip(self._trim)
        markers = tuple(filter(None, markers))
        places = [(at, marker) for marker in markers if (at := text.find(marker)) >= 0]
        at, found = min(places, default=(0, ""))
        if found:
            taken = text[:at].rstrip()
            self._lead = text[len(taken) : at + len(found)]
            self._pending = text[at + len(found) :]
        else:
            at = min((start_of_partial(text, marker) for marker in markers), default=len(text))
            waits = markers and (chunk.finish_reason is None or self._is_cut(text[at:], chunk))
            taken = text[:at].rstrip() if waits else text
            self._pending = text[len(taken) :]
        if taken:
            self._trim = ""
        return taken, found
