"""Finds a model's files, in a folder or on the hub, and refuses those that would not load."""

import os
from pathlib import Path

from splitserve.core.errors import StartupError
from splitserve.core.model_files import is_listed, require_content
from splitserve.models import hub
from splitserve.models.spec import load_spec, weight_files
from splitserve.models.weight_checks import (
    check_before_download,
    check_headers,
    check_listing,
    other_format,
)
from splitserve.text.vocabulary import end_token_ids, load_tokenizer, vocabulary_file

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def fetch_description(model: str, revision: str | None) -> Path:
    """A folder with everything but the weights, which is enough to refuse a model."""
    folder = fetch_config(model, revision, _SMALL_FILES)
    if not (vocabulary := vocabulary_file(folder)):
        raise _lacks(model, folder, "tokenizer.json")
    require_content(vocabulary)
    return folder


def fetch_config(model: str, revision: str | None, files: list[str] | None = None) -> Path:
    """A folder with `config.json`. Of the hub's files, that alone is fetched by default."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if model.lower().endswith(".gguf"):
            raise StartupError(f"model {model!r} is a GGUF file; weights must be safetensors")
        if folder.is_symlink() and not folder.exists():
            raise StartupError(f"model {model!r} is a link to {folder.readlink()}, which is gone")
        if folder.exists() or model.startswith(("/", ".", "~")):
            raise StartupError(f"model {model!r} is not a folder")
        files = files or ["config.json"]
        # A part, left by a tool that read only the tokenizer, may lack files that change answers.
        cached = hub.cached(model, revision, files)
        folder = cached if cached and _is_whole(cached) else hub.download(model, revision, files)
    if not is_listed(folder / "config.json"):
        raise _lacks(model, folder, "config.json")
    require_content(folder / "config.json")
    return folder


def fetch_checkpoint(model: str, revision: str | None) -> Path:
    """A folder with the whole model. What its small files rule out downloads no weights."""
    folder = fetch_description(model, revision)
    is_quantised = load_spec(folder).quantisation is not None
    end_token_ids(folder, load_tokenizer(folder))
    if _is_local(model) or _is_whole(folder):
        shards = (name for name in weight_files(folder) if is_listed(folder / name))
        check_listing(
            model, folder, {*os.listdir(folder), *shards}
        )  # a shard may be in a subfolder
    else:
        commit = folder.name  # which a snapshot is named for, so the weights match the description
        check_listing(model, folder, hub.listing(model, commit))
        check_before_download(folder, is_quantised)
        folder = hub.download_weights(model, commit, weight_files(folder))
    check_headers(folder, is_quantised)
    return folder


def _is_local(model: str) -> bool:
    return Path(model).expanduser().is_dir()


def _is_whole(folder: Path) -> bool:
    """Of a snapshot in the hub's cache. A download mends its dangling links."""
    if not vocabulary_file(folder):
        return False
    small = [file for file in folder.iterdir() if any(map(file.match, _SMALL_FILES))]
    if not all(map(Path.exists, [folder / "config.json", *small])):
        return False
    return all((folder / name).exists() for name in weight_files(folder))


def _lacks(model: str, folder: Path, name: str) -> StartupError:
    files = os.listdir(folder) if _is_local(model) else hub.listing(model, folder.name)
    return StartupError(f"model {model!r} has no {name}{other_format(files)}")
