"""Gets a model's files from the Hugging Face hub or its cache, with one progress bar."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, list_repo_files, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from splitserve.core.errors import StartupError

_TOTAL_BYTES_BAR = "huggingface_hub.snapshot_download"  # others count files and network bytes
_LOGGED_BAR_INTERVAL_S = 30


def cached(model: str, revision: str | None, files: list[str]) -> Path | None:
    """The snapshot's folder, which may hold only some of the files."""
    with _explained(model, revision), contextlib.suppress(OSError):
        return _snapshot(model, revision, files, local_files_only=True)
    return None


def download(model: str, revision: str | None, files: list[str]) -> Path:
    """For small files, so with no bar. Where the hub is out of reach, the cache serves."""
    with _explained(model, revision):
        return _snapshot(model, _commit(model, revision), files, tqdm_class=_HiddenBar)


def download_weights(model: str, commit: str, files: list[str]) -> Path:
    with _explained(model, commit), _one_bar() as bar:
        return _snapshot(model, commit, files, tqdm_class=bar)


def listing(model: str, commit: str) -> list[str]:
    with _explained(model, commit):
        return list_repo_files(model, revision=commit)


def _snapshot(model: str, revision: str | None, files: list[str], **options: Any) -> Path:
    folder = snapshot_download(
        model, revision=revision, allow_patterns=files, ignore_patterns=["*/*"], **options
    )
    return Path(folder)


def _commit(model: str, revision: str | None) -> str | None:
    """The one that files come from, as in `transformers`. A mirror's API may name one it lacks."""
    try:
        config = hf_hub_download(model, "config.json", revision=revision, tqdm_class=_HiddenBar)
    except errors.EntryNotFoundError:
        return revision
    return Path(config).parent.name


class _HiddenBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]


@contextlib.contextmanager
def _one_bar() -> Iterator[type[tqdm]]:
    """The hub's client makes up to three, and leaves those of bytes open."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = options.get("name") != _TOTAL_BYTES_BAR
            options |= {"desc": "Downloading weights", "bar_format": None}
            if not sys.stderr.isatty():
                options["mininterval"] = options["maxinterval"] = _LOGGED_BAR_INTERVAL_S
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]
            bars.callback(self.close)

        def set_description(self, *args: Any, **options: Any) -> None:
            """The client would rename it after a stage of its own."""

    with contextlib.ExitStack() as bars:
        yield Bar


@contextlib.contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
        return
    except errors.GatedRepoError:
        cause = "it is gated: accept its terms on the hub and set HF_TOKEN"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision {revision!r}"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "no such folder or hub repository (a private one needs HF_TOKEN)"
    except Exception as error:  # the hub client passes on its HTTP library's own errors
        first_line = str(error.__cause__ or error).strip().partition("\n")[0]
        cause = f"it is not a folder, and the hub did not serve it ({first_line})"
    raise StartupError(f"cannot load model {model!r}: {cause}")
