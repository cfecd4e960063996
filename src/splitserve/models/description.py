"""Says how a model would be served, from its configuration alone."""

from pathlib import Path

from splitserve.core.model_files import read_json
from splitserve.models.families import FAMILIES
from splitserve.models.general.spec import GeneralSpec
from splitserve.models.quantisation_config import read_quantisation
from splitserve.models.spec import ModelSpec, load_spec

Described = ModelSpec | GeneralSpec


def describe(folder: Path, quantization: str = "none", model_impl: str = "auto") -> Described:
    """A `ModelSpec` takes the tuned path. Raises StartupError for a model that is not served."""
    stored = read_json(folder / "config.json")
    model_type = stored.get("model_type")
    if model_impl == "auto" and isinstance(model_type, str) and model_type in FAMILIES:
        quantisation = read_quantisation(stored, quantization, folder)
        if not quantisation or quantisation.has_tuned_kernels:
            return load_spec(folder, quantization)
    from splitserve.models.general.survey import survey  # takes seconds to import

    return survey(stored, read_quantisation(stored, quantization, folder))
