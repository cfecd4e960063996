"""Loads a model's tokenizer, for the router and for the workers' grammars alike."""

import functools
import hashlib
import importlib.util
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

from splitserve.config.chat import ChatSettings, is_template
from splitserve.core.errors import StartupError
from splitserve.core.model_files import is_listed, read_json, read_optional_json, require_content
from splitserve.text.formats.known import CALL_FORMATS

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
_SETTINGS, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
# In lower-case ASCII, which no sound tokenizer normalises or lacks.
_SAMPLE = "the 12 quick foxes jump over it, don't they?"


def vocabulary_file(folder: Path) -> Path | None:
    return next(filter(is_listed, (folder / name for name in _VOCABULARY_FILES)), None)


def load_tokenizer(folder: Path, template: str | None = None) -> Any:
    """transformers' tokenizer, whose `backend_tokenizer` neither pads nor truncates.

    `template` takes the place of the model's chat template.
    """
    from transformers import AutoTokenizer, TokenizersBackend  # takes seconds to import

    if not (vocabulary := vocabulary_file(folder)):
        raise StartupError(f"{folder} has no tokenizer.json")
    files = _files_read(vocabulary)
    for file in files:
        require_content(file)
    loader: Any = AutoTokenizer if _needs_its_class(vocabulary) else TokenizersBackend
    try:
        tokenizer = loader.from_pretrained(folder, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        decoded = backend.decode(backend.encode(_SAMPLE, add_special_tokens=False).ids)
    except Exception as error:
        for file in (*files, folder / "config.json"):  # transformers does not say which it was
            _require_well_formed(file)
        cause = " ".join(str(error).split())[:200]
        if vocabulary.suffix == ".model" and not importlib.util.find_spec("sentencepiece"):
            cause = "with no tokenizer.json, it needs `pip install sentencepiece`"
        names = ", ".join(file.name for file in files)
        raise StartupError(f"cannot load the tokenizer in {folder} ({names}): {cause}") from error
    if decoded.strip() != _SAMPLE:
        raise StartupError(
            f"the tokenizer of {vocabulary} does not give back the text that it encodes: "
            f"{_SAMPLE!r} became {decoded!r}"
        )
    if template:
        tokenizer.chat_template = template
        return tokenizer
    file = folder / (_TEMPLATE if is_listed(folder / _TEMPLATE) else _SETTINGS)
    if not tokenizer.chat_template and (found := processor_template(folder)):
        file, tokenizer.chat_template = found
    render = functools.partial(tokenizer.apply_chat_template, tokenize=False)
    _require_whole_template(render, f"in {file}")
    return tokenizer


def given_template(settings: ChatSettings) -> str | None:
    """The text of the `chat_template` setting, which may name a file."""
    text, place = settings.chat_template, "that chat_template gives"
    if not text:
        return None
    if not is_template(text):
        file, place = Path(text).expanduser(), f"in {text}"
        try:
            text = file.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or "it is not in UTF-8"
            raise StartupError(f"chat_template: cannot read {file}: {cause}") from None
        if not is_template(text) or file.suffix == ".json":
            raise StartupError(
                f"chat_template: {file} must hold a Jinja template, and nothing else"
            )
    _require_whole_template(renderer(text), place)
    return text


def renderer(template: str) -> Callable[..., str]:
    """Writes a conversation as `apply_chat_template` does, but with no tokenizer."""
    from transformers.utils.chat_template_utils import render_jinja_template

    def render(messages: list[Any], **variables: Any) -> str:
        variables |= {"bos_token": "", "eos_token": ""}
        return render_jinja_template([messages], chat_template=template, **variables)[0][0]

    return render


def processor_template(folder: Path) -> tuple[Path, str] | None:
    """A multimodal checkpoint may keep its chat template where only its processor looks."""
    for file in (folder / name for name in _PROCESSOR_FILES):
        if template := read_optional_json(file).get("chat_template"):
            if not isinstance(template, str):
                raise StartupError(f"chat_template in {file} must be a string")
            return file, template
    return None


def end_token_ids(folder: Path, tokenizer: Any) -> list[int]:
    """Every id that the tokenizer or the model's files call an end, or that ends a call's turn."""
    found: list[int | None] = [tokenizer.eos_token_id]
    for file in (folder / "config.json", folder / "generation_config.json"):
        keys = read_optional_json(file)
        ids = keys.get("eos_token_id")
        if ids is None and isinstance(text := keys.get("text_config"), dict):  # it is multimodal
            ids = text.get("eos_token_id")
        found += ids if isinstance(ids, list) else [ids]
        if not all(token is None or type(token) is int for token in found):
            raise StartupError(f"eos_token_id in {file} must be token ids, not {ids!r}")
    added = tokenizer.get_added_vocab()
    for calls in CALL_FORMATS:
        if added.keys() >= {*calls.end_tokens}:
            found += [added[text] for text in calls.end_tokens]
    known = range(len(tokenizer))
    return [token for token in dict.fromkeys(found) if token is not None and token in known]


def _files_read(vocabulary: Path) -> list[Path]:
    """The files that loading reads. A clone may well leave the others as Git LFS pointers."""
    folder = vocabulary.parent
    names = [_SETTINGS, _TEMPLATE]
    if "added_tokens_decoder" not in read_optional_json(folder / _SETTINGS):
        names += ["special_tokens_map.json", "added_tokens.json"]
    optional = [folder / name for name in names if is_listed(folder / name)]
    merges = [folder / "merges.txt"] if vocabulary.name == "vocab.json" else []
    return [vocabulary, *merges, *optional, *folder.glob("additional_chat_templates/*.jinja")]


def _needs_its_class(vocabulary: Path) -> bool:
    """Whether to load through the class that the checkpoint names, and not the file as it is.

    A class keeps only the vocabulary of `tokenizer.json` and splits text its own way, which gives
    garbage when the name is wrong. Llama's and GPT-2's are used over files of their own kind:
    there they set the ids of spaces beside special tokens and digits, as in transformers.
    """
    if vocabulary.name != "tokenizer.json":
        return True
    config = read_optional_json(vocabulary.with_name("config.json"))
    settings = read_optional_json(vocabulary.with_name(_SETTINGS))
    if config.get("model_type") == "qwen2":  # which gets Qwen's class, whichever it names
        return False
    named = str(settings.get("tokenizer_class") or config.get("tokenizer_class"))
    if named.removesuffix("Fast") not in ("LlamaTokenizer", "CodeLlamaTokenizer", "GPT2Tokenizer"):
        return False
    match read_json(vocabulary):
        case {"model": {"byte_fallback": True}, "decoder": {"type": "Sequence" | "Metaspace"}}:
            return "Llama" in named
        case {"pre_tokenizer": {"pretokenizers": [{"type": "Digits"}, {"use_regex": True}]}}:
            return "GPT2" in named
    return False


def _require_well_formed(file: Path) -> None:
    """As transformers reads it: in UTF-8, with no byte order mark."""
    if file.suffix in (".json", ".jinja", ".txt") and is_listed(file):
        try:
            text = file.read_text("utf-8")
            if file.suffix == ".json":
                json.loads(text)
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {file}: {error}") from None


def _require_whole_template(render: Callable[..., str], place: str) -> None:
    """Checks only the syntax: a template may refuse any conversation, or need a variable."""
    try:
        render([{"role": "user", "content": _SAMPLE}])
    except Exception as error:
        if type(error) is jinja2.TemplateSyntaxError:
            raise StartupError(
                f"the chat template {place} is cut short or not valid: "
                f"line {error.lineno}: {error.message}"
            ) from None


def tokenizer_digest(folder: Path) -> str:
    file = vocabulary_file(folder)
    assert file
    return hashlib.sha256(file.read_bytes()).hexdigest()
