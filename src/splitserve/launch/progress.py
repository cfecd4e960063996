"""Shows what each part of a starting cluster is doing."""

import time

from rich.console import Console
from rich.status import Status

_DONE = ("ready", "drained")


class StartupProgress:
    """A line for each change, and on a terminal a spinner for what is still under way."""

    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, soft_wrap=True)
        self._spinner = Status("", console=self._console)
        self._phases: dict[str, str] = {}
        self._began_s = time.monotonic()

    def note(self, text: str) -> None:
        self._console.print(f"[{time.monotonic() - self._began_s:5.1f} s] {text}")

    def phase(self, part: str, phase: str) -> None:
        if self._phases.get(part) == phase:
            return
        self._phases[part] = phase
        self.note(f"{part}: {phase}")
        pending = [f"{name}: {doing}" for name, doing in self._phases.items() if doing not in _DONE]
        if pending and self._console.is_terminal:
            self._spinner.update(", ".join(pending))
            self._spinner.start()
        else:
            self.close()

    def close(self) -> None:
        self._spinner.stop()
