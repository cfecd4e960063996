"""Reads a model's configuration and chat template, and refuses what a worker's start would."""

from dataclasses import dataclass
from pathlib import Path

from splitserve.config import Config
from splitserve.core.cache_layout import CacheLayout
from splitserve.core.errors import StartupError
from splitserve.core.model_files import is_listed, read_json, read_optional_json
from splitserve.models.checkpoint import fetch_config, fetch_description
from splitserve.models.description import Described, describe, served_dtype
from splitserve.text.template_traits import Traits, read_traits
from splitserve.text.tokenizer import Tokenizer
from splitserve.text.vocabulary import given_template, processor_template, renderer, vocabulary_file
from splitserve.tools.planner.hardware import VALUE_BYTES


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    name: str
    model_type: str
    spec: Described
    dtype: str
    layout: CacheLayout
    context_tokens: int
    has_tokenizer: bool
    template: Traits | None
    names_parser: bool  # the settings chose the format of calls, and not the template


def read_facts(config: Config) -> ModelFacts:
    folder = fetch_config(config.model, config.revision, ["config.json", "hf_quant_config.json"])
    spec = describe(folder, config.quantization, config.model_impl)
    spec.check_ranks(config.tensor_parallel_size)
    dtype = served_dtype(spec, config.dtype, config.device)
    if dtype not in VALUE_BYTES:
        raise StartupError(f"the checkpoint's dtype {dtype} is not supported; set --dtype")
    value_bytes = VALUE_BYTES[dtype] if config.kv_cache_dtype == "auto" else 1
    layout = spec.cache_layout(config.block_size, value_bytes, config.tensor_parallel_size)
    context_tokens = spec.context_tokens(config.max_model_len)
    if not Path(config.model).expanduser().is_dir():
        folder = fetch_description(config.model, folder.name)  # a snapshot is named for its commit
    template = given_template(config) or _template_source(folder)
    if has_tokenizer := bool(vocabulary_file(folder)):
        traits = Tokenizer(folder, config).template.traits  # refuses one that does not load
    else:
        traits = read_traits(template, renderer(template), config)
    return ModelFacts(
        name=config.model,
        model_type=read_json(folder / "config.json")["model_type"],
        spec=spec,
        dtype=dtype,
        layout=layout,
        context_tokens=context_tokens,
        has_tokenizer=has_tokenizer,
        template=traits if template else None,
        names_parser=config.tool_call_parser != "auto",
    )


def _template_source(folder: Path) -> str:
    """From where transformers' tokenizers take it, since the folder may have no vocabulary."""
    files = [folder / "chat_template.jinja", *folder.glob("additional_chat_templates/*.jinja")]
    try:
        if sources := [file.read_text("utf-8") for file in files if is_listed(file)]:
            return "".join(sources)
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read the chat template in {folder}: {error}") from None
    given = read_optional_json(folder / "tokenizer_config.json").get("chat_template") or ""
    if not given and (found := processor_template(folder)):
        return found[1]
    if isinstance(given, list):
        given = {each["name"]: each["template"] for each in given}
    return "".join(given.values() if isinstance(given, dict) else given)
