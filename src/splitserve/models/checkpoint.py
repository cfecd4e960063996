"""Finds a model's files, in a folder or on the hub, and refuses those that would not load."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, list_repo_files, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from splitserve.core.errors import StartupError
from splitserve.core.model_files import is_listed, read_json, require_content
from splitserve.models.dead_downloads import remove_dead_downloads
from splitserve.models.description import describe
from splitserve.models.quantisation_config import MODELOPT_FILE
from splitserve.models.weight_checks import (
    HEAD_FILES,
    check_before_download,
    check_headers,
    check_listing,
    choose_head_file,
    head_file,
    other_format,
    weight_files,
)
from splitserve.text.vocabulary import end_token_ids, load_tokenizer, vocabulary_file

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_HEAD_KEYS = {
    "eagle3": {"draft_vocab_size", "eagle_config"},
    "medusa": {"medusa_num_heads", "truncated_vocab_size"},
}
_TOTAL_BYTES_BAR = "huggingface_hub.snapshot_download"  # others count files and network bytes
_LOGGED_BAR_INTERVAL_S = 30


def fetch_description(model: str, revision: str | None) -> Path:
    """A folder with everything but the weights, which is enough to refuse a model."""
    folder = fetch_config(model, revision, _SMALL_FILES)
    if not (vocabulary := vocabulary_file(folder)):
        raise _lacks(model, folder, "tokenizer.json")
    require_content(vocabulary)
    return folder


def fetch_config(model: str, revision: str | None, files: list[str] | None = None) -> Path:
    """A folder with `config.json`. Of the hub's files, by default only that and ModelOpt's."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if model.lower().endswith(".gguf"):
            raise StartupError(f"model {model!r} is a GGUF file; weights must be safetensors")
        if folder.is_symlink() and not folder.exists():
            raise StartupError(f"model {model!r} is a link to {folder.readlink()}, which is gone")
        if folder.exists() or model.startswith(("/", ".", "~")):
            raise StartupError(f"model {model!r} is not a folder")
        files = files or ["config.json", MODELOPT_FILE]
        folder = _cached(model, revision, files) or _download(model, revision, files)
    if not is_listed(folder / "config.json"):
        raise _lacks(model, folder, "config.json")
    require_content(folder / "config.json")
    return folder


def fetch_checkpoint(model: str, revision: str | None, model_impl: str = "auto") -> Path:
    """A folder with the whole model. What its small files rule out downloads no weights."""
    folder = fetch_description(model, revision)
    is_quantised = describe(folder, model_impl=model_impl).quantisation is not None
    end_token_ids(folder, load_tokenizer(folder))
    if _is_local(model) or _is_whole(folder):
        shards = (name for name in weight_files(folder) if is_listed(folder / name))
        check_listing(model, folder, {*os.listdir(folder), *shards})  # shards may be in subfolders
    else:
        commit = folder.name  # which a snapshot is named for, so the weights match the description
        check_listing(model, folder, _list_files(model, commit))
        check_before_download(folder, is_quantised)
        remove_dead_downloads()
        folder = _download(model, commit, weight_files(folder), shows_progress=True)
        remove_dead_downloads()  # of those that died while this one waited for their locks
    check_headers(folder, is_quantised)
    return folder


def fetch_drafter(model: str, method: str | None) -> Path:
    """The folder of `spec_model`, which is a head or a whole model, as `spec_method` says."""
    is_head = method in ("eagle3", "medusa")
    cached = _cached_head(model) if is_head and not _is_local(model) else None
    folder = cached or fetch_config(model, None)
    keys = read_json(folder / "config.json").keys()
    for kind, marks in _HEAD_KEYS.items():
        if marks & keys and method != kind:
            raise StartupError(f"spec_model {model!r} is a head: set --spec-method {kind}")
    if not is_head:
        return fetch_checkpoint(model, None)
    if not cached and not _is_local(model):
        name = choose_head_file(model, _list_files(model, folder.name))
        remove_dead_downloads()
        folder = _download(model, folder.name, [name], shows_progress=True)
    require_content(head_file(folder))
    return folder


def _cached_head(model: str) -> Path | None:
    with contextlib.suppress(OSError, errors.HFValidationError):
        folder = _snapshot(model, None, ["config.json"], local_files_only=True)
        if (folder / "config.json").exists() and any((folder / f).exists() for f in HEAD_FILES):
            return folder
    return None


def _is_local(model: str) -> bool:
    return Path(model).expanduser().is_dir()


def _is_whole(folder: Path) -> bool:
    """Whether a snapshot in the hub's cache has the whole model, with no dangling link."""
    if not vocabulary_file(folder):
        return False
    small = [file for file in folder.iterdir() if any(map(file.match, _SMALL_FILES))]
    if not all(map(Path.exists, [folder / "config.json", *small])):
        return False
    return all((folder / name).exists() for name in weight_files(folder))


def _lacks(model: str, folder: Path, name: str) -> StartupError:
    files = os.listdir(folder) if _is_local(model) else _list_files(model, folder.name)
    return StartupError(f"model {model!r} has no {name}{other_format(files)}")


def _cached(model: str, revision: str | None, files: list[str]) -> Path | None:
    """The cached snapshot, if it is whole. A partial one may lack files that change answers."""
    folder = None
    with _explained(model, revision), contextlib.suppress(OSError):
        folder = _snapshot(model, revision, files, local_files_only=True)
    return folder if folder and _is_whole(folder) else None


def _download(
    model: str, revision: str | None, files: list[str], shows_progress: bool = False
) -> Path:
    """Where the hub is out of reach, its client serves from the cache."""

    class Bar(tqdm):
        """The client makes up to three bars, and leaves those of bytes open. We show one."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = not (shows_progress and options.get("name") == _TOTAL_BYTES_BAR)
            options |= {"desc": "Downloading weights", "bar_format": None}
            if not sys.stderr.isatty():
                options["mininterval"] = options["maxinterval"] = _LOGGED_BAR_INTERVAL_S
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]
            bars.callback(self.close)

        def set_description(self, *args: Any, **options: Any) -> None:
            """The client would rename it after a stage of its own."""

    with _explained(model, revision), contextlib.ExitStack() as bars:
        return _snapshot(model, revision, files, tqdm_class=Bar)


def _snapshot(model: str, revision: str | None, files: list[str], **options: Any) -> Path:
    folder = snapshot_download(
        model, revision=revision, allow_patterns=files, ignore_patterns=["*/*"], **options
    )
    return Path(folder)


def _list_files(model: str, commit: str) -> list[str]:
    with _explained(model, commit):
        return list_repo_files(model, revision=commit)


@contextlib.contextmanager
def _explained(model: str, revision: str | None) -> Iterator[None]:
    """Turns whatever the hub's client raises into one line that names the cause."""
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
        if isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES, errno.ENOSPC):
            cache = constants.HF_HUB_CACHE
            cause = f"{cache} does not hold all of it, and cannot be written ({error.strerror})"
    raise StartupError(f"cannot load model {model!r}: {cause}")
