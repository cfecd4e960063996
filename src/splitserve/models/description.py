"""Says how a model would be served, from its configuration alone."""

import sys
from pathlib import Path

from splitserve.core.model_files import read_json
from splitserve.models.families import FAMILIES
from splitserve.models.general.spec import GeneralSpec
from splitserve.models.general.survey_process import survey_apart
from splitserve.models.quantisation_config import read_quantisation
from splitserve.models.spec import ModelSpec, load_spec

Described = ModelSpec | GeneralSpec


def describe(folder: Path, quantization: str = "none", model_impl: str = "auto") -> Described:
    """A `ModelSpec` takes the tuned path. Raises StartupError for a model that is not served."""
    stored = read_json(folder / "config.json")
    model_type = stored.get("model_type")
    quantisation = read_quantisation(stored, quantization, folder)
    is_tuned = model_impl == "auto" and isinstance(model_type, str) and model_type in FAMILIES
    if is_tuned and (not quantisation or quantisation.has_tuned_kernels):
        return load_spec(folder, quantization)
    if sys.modules.get("torch", True) is None:  # its import is blocked
        return survey_apart(stored, quantisation)
    from splitserve.models.general.survey import survey  # takes seconds to import

    return survey(stored, quantisation)


def served_dtype(spec: Described, asked: str, device: str) -> str:
    """`asked` is the setting `dtype`. A GPU's matrix units do no true float32."""
    if asked != "auto":
        return asked
    return "bfloat16" if spec.dtype == "float32" and device == "cuda" else spec.dtype
