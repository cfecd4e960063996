"""The head that is trained is the head that is served."""

import contextlib
import itertools

import torch

from benchmarks.eagle3.corpus import write_chats
from benchmarks.eagle3.training import Training, target_layers
from splitserve.config import Config
from splitserve.models.spec import load_spec
from splitserve.worker.loading import load_engine
from splitserve.worker.slot import WorkerSlot
from support.checkpoints import reference_model, write_checkpoint
from support.clusters import random_prompt
from support.draft_heads import guesses


def test_a_worker_guesses_what_the_head_did_in_training(tmp_path, drafts_look_free):
    model = write_checkpoint(tmp_path / "model", num_hidden_layers=6)
    spec, layers = load_spec(model), target_layers(load_spec(model))
    with contextlib.closing(write_chats(model, spec, (*layers, spec.layers), 1, 0)) as written:
        training = Training(model, spec, list(itertools.islice(written, 8)))
    training.run(minutes=0.005)
    training.save(tmp_path / "head")
    config = Config(
        model=str(model),
        spec_method="eagle3",
        spec_model=str(tmp_path / "head"),
        spec_tokens=3,
        device="cpu",
        kv_blocks=8,
        max_num_batched_tokens=32,
    )
    engine = load_engine(config, WorkerSlot(id="w", role="decode", neighbours=2), print).engine
    with contextlib.closing(engine):
        _, made = guesses(engine, [random_prompt(20, 0)], max_tokens=12)
    assert max(len(drafts) for _, drafts in made) == 3
    for tokens, drafts in made:
        text = torch.tensor([*tokens, *drafts[:-1]])
        with torch.no_grad():
            states = reference_model(str(model))(text[None, :-1], output_hidden_states=True)
            inputs = torch.cat([states.hidden_states[layer][0] for layer in layers], 1)
            logits = training.head.forward(text[1:], inputs, len(tokens) - 2, len(drafts))
        for (row, *_), draft in zip(logits, drafts, strict=True):
            assert row.max() - row[draft] < 0.1  # the checkpoint is in bfloat16
