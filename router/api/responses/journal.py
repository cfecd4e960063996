"""A background response's log, as its router writes it. Listeners see only what the store has.

Each entry is an event, with the output tokens that came since the entry before. So the log holds
all that a later router needs to go on after the last event that anyone may have seen.
"""

from splitserve.router.api.responses.output_items import Event
from splitserve.router.api.responses.store.port import Progress
from splitserve.router.api.responses.store.records import (
    Checkpoint,
    read_checkpoint,
    read_token_ids,
    write_checkpoint,
    write_entry,
)


class Journal:
    def __init__(self, progress: Progress, has_events: bool) -> None:
        """Without events, as when nobody can listen, it logs only the tokens."""
        self.fence = progress.fence
        self.has_events = has_events
        self.size = progress.size
        self.checkpoint = Checkpoint("", (), self.fence)
        if progress.checkpoint:
            self.checkpoint = read_checkpoint(progress.checkpoint)
        self._entries = list(progress.entries)
        self._stored = len(self._entries)
        self._events: list[Event] = []  # these and the tokens are not entries yet
        self._token_ids: list[int] = []

    @property
    def adoptions(self) -> int:
        """Since a router last brought it further."""
        return self.fence - self.checkpoint.fence

    def logged_ids(self) -> list[int]:
        return [token_id for entry in self._entries for token_id in read_token_ids(entry)]

    def add_tokens(self, token_ids: list[int]) -> None:
        self._token_ids += token_ids

    def add_event(self, event: Event, checkpoint: Checkpoint) -> None:
        """Deltas that wait for the same write become one event."""
        self.checkpoint = checkpoint
        if self._events and _continues(self._events[-1], event):
            self._events[-1] = _joined(self._events[-1], event)
        else:
            self._events.append(event)

    def unstored(self) -> Progress:
        return self._since(self._stored)

    def whole(self) -> Progress:
        return self._since(0)

    def note_stored(self, progress: Progress) -> None:
        self._stored = max(self._stored, progress.start + len(progress.entries))

    def ended_by(self, events: list[Event]) -> Progress:
        """The journal does not keep these, because they must be stored only with the end."""
        self._seal()
        entries = self._entries + self._write([], events) if self.has_events else []
        return Progress(self.fence, b"", 0, entries)

    def _since(self, start: int) -> Progress:
        self._seal()
        entries = self._entries[start:]
        checkpoint = write_checkpoint(self.checkpoint) if entries else b""
        return Progress(self.fence, checkpoint, start, entries)

    def _seal(self) -> None:
        if self._events:
            entries = self._write(self._token_ids, self._events)
            self._entries += entries
            self.size += Progress(entries=entries).size
            self._events, self._token_ids = [], []

    def _write(self, token_ids: list[int], events: list[Event]) -> list[bytes]:
        if not self.has_events:
            return [write_entry(token_ids, None)]
        first = len(self._entries)
        return [
            write_entry([] if at else token_ids, event | {"sequence_number": first + at})
            for at, event in enumerate(events)
        ]


def _continues(earlier: Event, later: Event) -> bool:
    """Another item would have begun with events of other types."""
    return "delta" in later and earlier["type"] == later["type"]


def _joined(earlier: Event, later: Event) -> Event:
    return earlier | {
        key: earlier[key] + later[key] for key in ("delta", "logprobs") if key in later
    }
