"""The command that measures what one configuration loses against another."""

import sys
import traceback
from typing import Any

from typer import Exit

from splitserve.cli.lifetime import stoppable
from splitserve.cli.loadtest import flags_of
from splitserve.core.errors import SplitserveError
from splitserve.tools.quality.options import QualityOptions

_NOT_MEASURED, _INTERRUPTED = 2, 130
_STATUSES = {"pass": 0, "fail": 1, "inconclusive": _NOT_MEASURED}


@flags_of(QualityOptions)
def quality(**flags: Any) -> None:
    """Measure what a configuration loses. Exits with 1 if too much, and 2 if it cannot tell."""
    status = _INTERRUPTED
    with stoppable():
        try:
            from splitserve.tools.quality.command import run_command

            status = _STATUSES[run_command(QualityOptions(**flags))]
        except SplitserveError as error:
            print(f"error: {error}", file=sys.stderr)
            status = _NOT_MEASURED
        except Exception:  # Python's own status for it would be that of a failed gate
            traceback.print_exc()
            status = _NOT_MEASURED
    raise Exit(status)
