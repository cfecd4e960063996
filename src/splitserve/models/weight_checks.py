"""What can be told of a checkpoint's weights without loading them, and so without torch."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from splitserve.core.errors import StartupError
from splitserve.core.model_files import is_listed, read_json, require_content

WEIGHT_INDEX = "model.safetensors.index.json"
WHOLE_WEIGHTS = "model.safetensors"
HEAD_FILES = (WHOLE_WEIGHTS, "medusa_lm_head.safetensors", "pytorch_model.bin", "medusa_lm_head.pt")
_QUANTISED = ("qweight", "weight_packed", "weight_scale", "_scale_inv", "_proj_blocks")
_QUANTISER_FILES = ("quantize_config.json", "quant_config.json")
_OTHER_FORMATS = {
    r"adapter_config\.json": "it is a LoRA adapter, so merge it into its base model and serve that",
    r".*\.gguf": "GGUF is not supported, and weights must be safetensors",
    r"pytorch_model.*\.bin|.*\.pth": "PyTorch's pickles are not supported, and weights must be "
    "safetensors",
    r"consolidated.*\.safetensors": "Mistral's own layout is not supported",
}


def weight_map(folder: Path) -> dict[str, str]:
    """The shard of each tensor, by the index. Empty if there is no index."""
    if not is_listed(index := folder / WEIGHT_INDEX):
        return {}
    shards = read_json(index).get("weight_map", {})
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise StartupError(f"cannot read {index}: weight_map must give each tensor's file")
    return shards


def weight_files(folder: Path) -> list[str]:
    return sorted(set(weight_map(folder).values())) or [WHOLE_WEIGHTS]


def head_file(folder: Path) -> Path:
    """A draft head's weights, which are in one file."""
    return folder / choose_head_file(str(folder), [f for f in HEAD_FILES if is_listed(folder / f)])


def choose_head_file(head: str, files: Collection[str]) -> str:
    for name in HEAD_FILES:
        if name in files:
            return name
    raise StartupError(f"the draft head {head!r} has none of {', '.join(HEAD_FILES)}")


def other_format(files: Iterable[str]) -> str:
    """The end of a message about a missing file, if the other files tell why."""
    names = sorted(files)
    for pattern, cause in _OTHER_FORMATS.items():
        if found := [name for name in names if re.fullmatch(pattern, name)]:
            return f" (it has {found[0]}): {cause}"
    return ""


def check_listing(model: str, folder: Path, files: Collection[str]) -> None:
    """`files` are the names that the model has, on the hub or in `folder`."""
    index = f"{WEIGHT_INDEX} of model {model!r}"
    shards = weight_files(folder)
    missing = [name for name in shards if name not in files]
    numbered = sorted(name for name in files if re.fullmatch(r".*-\d+-of-\d+\.safetensors", name))
    if WEIGHT_INDEX not in files:
        if missing and numbered:
            raise StartupError(f"model {model!r} has {numbered[0]} but no {WEIGHT_INDEX}")
        if missing:
            raise StartupError(f"model {model!r} has no {WHOLE_WEIGHTS}{other_format(files)}")
    elif missing:
        remedy = "the index is stale, or the download is incomplete"
        if WHOLE_WEIGHTS in files:
            remedy = f"if {WHOLE_WEIGHTS} has the weights, delete the stale index"
        raise StartupError(f"{index} names {missing[0]}, which is missing; {remedy}")
    elif WHOLE_WEIGHTS in files and WHOLE_WEIGHTS not in shards:
        raise StartupError(
            f"model {model!r} has both {WHOLE_WEIGHTS} and the shards of {WEIGHT_INDEX}; "
            "serve a folder without whichever is stale"
        )
    else:
        series = set(map(_series, shards))
        if left_out := [n for n in numbered if n not in shards and _series(n) in series]:
            raise StartupError(f"{index} is stale: it leaves out {left_out[0]}")


def check_before_download(folder: Path, is_quantised: bool) -> None:
    """The index has the tensors' names. Without one, only a quantiser's own file tells."""
    if names := weight_map(folder):
        check_tensor_names(names, is_quantised)
    elif not is_quantised:
        for file in filter(Path.exists, (folder / name for name in _QUANTISER_FILES)):
            if read_json(file):
                raise StartupError(
                    f"{file} describes quantised weights, but config.json has no "
                    "quantization_config, which is the only place that it is read from"
                )


def check_headers(folder: Path, is_quantised: bool) -> None:
    stored = [name for shard in weight_files(folder) for name in tensor_names(folder / shard)]
    check_tensor_names(stored, is_quantised)
    # By module: quantisers rename a module's tensors, and some copy the old index all the same.
    modules = {name.rpartition(".")[0] for name in stored} | {"lm_head"}  # which may be tied
    for name, shard in weight_map(folder).items():
        if name.endswith(".weight") and name.removesuffix(".weight") not in modules:
            raise StartupError(f"{folder / WEIGHT_INDEX} is stale: {shard} has no {name}")


def has_plain_weights(folder: Path) -> bool:
    """False if any is quantised, or if the files are not all there to tell."""
    try:
        names = (name for shard in weight_files(folder) for name in tensor_names(folder / shard))
        return not any("weight_scale" in name or name.endswith(_QUANTISED) for name in names)
    except StartupError:
        return False


def tensor_names(path: Path) -> list[str]:
    from safetensors import SafetensorError, safe_open  # the GPU check runs without it

    require_content(path)
    try:
        with safe_open(path, "numpy") as file:
            return list(file.keys())
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is cut short or damaged ({error}); download it again") from None


def check_tensor_names(names: Iterable[str], is_quantised: bool) -> None:
    for name in names:
        if name.endswith(_QUANTISED) and not is_quantised:
            raise StartupError(
                f"{name} is of quantised weights, but config.json has no quantization_config"
            )
        if name.endswith(_QUANTISED) and name.startswith("model.embed_tokens."):
            raise StartupError(f"{name}: a checkpoint's embedding must not be quantised")


def _series(shard: str) -> str:
    return re.sub(r"-\d+-of-", "-of-", shard)
