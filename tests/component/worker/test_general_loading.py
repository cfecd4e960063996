"""A worker's engine on the general path."""

import contextlib

import pytest

from splitserve.config import Config
from splitserve.core.errors import StartupError
from splitserve.models.checkpoint import fetch_checkpoint
from splitserve.worker.loading import load_engine
from splitserve.worker.slot import WorkerSlot
from support.checkpoints import REAL_MODEL, assert_greedy, write_checkpoint
from support.clusters import random_prompt
from support.engines import generate
from support.families import write_family

SMALL = {"device": "cpu", "dtype": "float32", "kv_blocks": 32, "max_num_batched_tokens": 32}


def serve(folder, prompts, **settings):
    config = Config(model=str(folder), **SMALL, **settings)
    loaded = load_engine(config, WorkerSlot(id="w", role="decode", neighbours=2), lambda _: None)
    with contextlib.closing(loaded.engine.runner):
        return generate(loaded.engine, prompts, max_tokens=16), loaded.fingerprint


def test_the_real_model_gives_the_same_tokens_on_both_paths():
    folder, prompts = fetch_checkpoint(REAL_MODEL, None), [random_prompt(n, n) for n in (5, 50)]
    tuned, tuned_fingerprint = serve(folder, prompts)
    general, fingerprint = serve(folder, prompts, model_impl="transformers")
    assert general == tuned
    assert fingerprint["layout"] != tuned_fingerprint["layout"]


def test_either_path_drafts_for_the_other(tmp_path):
    general, tuned = write_family(tmp_path / "a", "olmo2"), write_checkpoint(tmp_path / "b")
    prompt = random_prompt(40, 0)
    for model, draft in ((general, tuned), (tuned, general)):
        (tokens,), _ = serve(model, [prompt], spec_model=str(draft))
        assert_greedy(model, prompt, tokens)


def test_a_draft_model_with_several_cache_groups_is_refused(tiny, tmp_path):
    draft = write_family(tmp_path, "qwen3_next")
    with pytest.raises(StartupError, match="has full and state cache groups"):
        serve(tiny, [], spec_model=str(draft))
