"""Published configurations, each shrunk to a tiny checkpoint, against transformers.

MODEL_CONFIGS names a folder that has a folder for each model, with its `config.json`.
"""

import json
import os
from pathlib import Path

import pytest

from splitserve.core.errors import StartupError
from splitserve.models.description import describe
from support.published_models import assert_matches_transformers, write_published

FOLDER = os.environ.get("MODEL_CONFIGS")
MODELS = sorted(file.parent for file in Path(FOLDER).glob("*/config.json")) if FOLDER else []
pytestmark = pytest.mark.skipif(not FOLDER, reason="MODEL_CONFIGS is not set")


def refusal(folder):
    try:
        describe(folder)
    except StartupError as error:
        return str(error)
    return None


def test_at_least_85_in_100_are_accepted():
    refused = {model.name: reason for model in MODELS if (reason := refusal(model))}
    assert MODELS and len(refused) <= 0.15 * len(MODELS), json.dumps(refused, indent=1)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_an_accepted_configuration_matches_transformers_when_shrunk(model, tmp_path):
    if reason := refusal(model):
        pytest.skip(f"refused: {reason}")
    assert_matches_transformers(*write_published(tmp_path, model))
