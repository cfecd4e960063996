import json

import pytest
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from splitserve.core.errors import StartupError
from splitserve.models.families import FAMILIES, Family
from splitserve.models.spec import load_spec


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_has_the_architecture_that_transformers_gives_it(model_type):
    assert FAMILIES[model_type].architecture == MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]


def test_one_entry_adds_a_dense_family(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "seed_oss"}))
    with pytest.raises(StartupError, match="model_type 'seed_oss'"):
        load_spec(tmp_path)
    monkeypatch.setitem(FAMILIES, "seed_oss", Family("SeedOssForCausalLM", qkv_bias=True))
    spec = load_spec(tmp_path)
    assert spec.qkv_bias and not spec.out_bias and spec.sliding_window is None
