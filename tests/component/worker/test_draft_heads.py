"""A worker's heads guess what their checkpoints say, and change no answer."""

import contextlib
import os

import pytest
import torch
from safetensors.torch import load_file, save_file

from splitserve.config import Config
from splitserve.core.errors import StartupError
from splitserve.engine.sequence import GenerationParams, PromptScoring, Sequence
from splitserve.worker.loading import load_engine
from splitserve.worker.slot import WorkerSlot
from support.checkpoints import VOCAB_SIZE, assert_greedy, write_checkpoint
from support.clusters import random_prompt
from support.draft_heads import (
    MTP_FAMILIES,
    assert_all_right,
    guesses,
    write_eagle3,
    write_medusa,
    write_with_mtp,
)
from support.engines import generate
from support.families import write_family
from support.quantised_checkpoints import quantise

pytestmark = pytest.mark.usefixtures("drafts_look_free")

SMALL = {"device": "cpu", "dtype": "float32", "kv_blocks": 32, "max_num_batched_tokens": 32}
SMALL |= {"max_model_len": 128, "spec_tokens": 3}
ALLOWED = [7, 70]  # so that even a random head is often right


@contextlib.contextmanager
def engine_of(model, method, head=None, **settings):
    settings |= {"spec_method": method, "spec_model": head and str(head)}
    config = Config(model=str(model), **SMALL | settings)
    loaded = load_engine(config, WorkerSlot(id="w", role="decode", neighbours=2), lambda _: None)
    with contextlib.closing(loaded.engine):
        yield loaded.engine


def assert_guesses_right(engine, model, logits_of, prompt, unseen=0, is_biased=True):
    allowed = ALLOWED if is_biased else None
    bias = dict.fromkeys(allowed or (), 100.0)
    (answer,), made = guesses(engine, [prompt], max_tokens=14, logit_bias=bias)
    assert_greedy(model, prompt, answer, allowed)
    assert sum(len(drafts) for _, drafts in made) > 6
    for tokens, drafts in made:
        logits = logits_of(tokens, drafts, unseen).clone()
        logits[:, ALLOWED] += 100 * is_biased
        shortfall = logits.amax(1) - logits[range(len(drafts)), drafts]
        assert shortfall.max() < 1e-3, f"{drafts} after {len(tokens)} tokens"


class Overlapping:
    """Makes the CPU's runner take steps ahead, as a GPU's does."""

    overlaps = True

    def __init__(self, runner):
        self.runner, self.close = runner, runner.close

    def launch(self, batch):
        for row in (batch.token_ids < 0).nonzero()[0]:
            batch.token_ids[row] = self.result.samples[-1 - batch.token_ids[row]]
        self.runner.launch(batch)

    def sample(self, sampling):
        result = self.result = self.runner.sample(sampling)()
        return lambda: result


def assert_head_is_followed(engine, model, logits_of):
    """The first prompt takes two chunks. The last hits blocks that the head has computed."""
    prompt = random_prompt(41, "head")
    assert_guesses_right(engine, model, logits_of, prompt, is_biased=False)
    assert_guesses_right(engine, model, logits_of, random_prompt(19, "other"))
    assert_guesses_right(engine, model, logits_of, prompt, is_biased=False)
    kept_counts = engine.speculator.kept_counts
    assert kept_counts[0] and sum(kept_counts[1:])


@pytest.mark.parametrize("layout", ["specforge", "eagle", "speculators", "modelopt", "windowed"])
def test_an_eagle3_head_guesses_as_its_layer_does(tiny, tmp_path, layout):
    logits_of = write_eagle3(tmp_path, tiny, layout)
    with engine_of(tiny, "eagle3", tmp_path) as engine:
        assert_head_is_followed(engine, tiny, logits_of)


def test_an_eagle3_head_reads_a_hybrid_on_the_general_path(tmp_path):
    model = write_family(tmp_path / "model", "qwen3_next")
    logits_of = write_eagle3(tmp_path / "head", model)
    with engine_of(model, "eagle3", tmp_path / "head") as engine:
        assert_head_is_followed(engine, model, logits_of)


@pytest.mark.parametrize(("cached", "length"), [(16, 17), (32, 41), (48, 110)])
def test_a_head_reads_zeros_only_for_a_prefix_that_it_never_saw(tiny, tmp_path, cached, length):
    logits_of, prompt = write_eagle3(tmp_path, tiny), random_prompt(length, "cached")
    with engine_of(tiny, "eagle3", tmp_path) as engine:
        speculator, engine.speculator = engine.speculator, None
        generate(engine, [prompt[:cached]], max_tokens=1)
        engine.speculator = speculator
        generate(engine, [[5]], max_tokens=2)
        assert_guesses_right(engine, tiny, logits_of, prompt, unseen=cached, is_biased=False)


@pytest.mark.parametrize("method", ["eagle3", "medusa"])
def test_a_prompt_may_end_in_a_step_of_one_token(tiny, tmp_path, method):
    logits_of = {"eagle3": write_eagle3, "medusa": write_medusa}[method](tmp_path, tiny)
    with engine_of(tiny, method, tmp_path) as engine:
        for prompt in ([5], random_prompt(33, 0)):
            assert_guesses_right(engine, tiny, logits_of, prompt, is_biased=False)


def test_a_scored_prompt_is_followed(tiny, tmp_path):
    logits_of, prompt = write_eagle3(tmp_path, tiny), random_prompt(70, "scored")
    sequence = Sequence(prompt[:], len(prompt), GenerationParams(max_tokens=6))
    sequence.scoring = PromptScoring(prompt[1:], 0)
    with engine_of(tiny, "eagle3", tmp_path) as engine:
        engine.scheduler.add(sequence)
        assert_all_right(guesses(engine, [])[1], logits_of)


def test_a_step_launched_ahead_loses_no_hidden_state(tiny, tmp_path):
    logits_of = write_eagle3(tmp_path, tiny)
    with engine_of(tiny, "eagle3", tmp_path) as engine:
        engine.runner = Overlapping(engine.runner)
        assert_all_right(guesses(engine, [random_prompt(40, 0)], max_tokens=8)[1], logits_of)


def test_sequences_in_one_batch_get_their_own_hidden_states(tiny, tmp_path):
    """The short ones decode beside the long prompt, in steps that draft nothing."""
    logits_of = write_eagle3(tmp_path, tiny)
    with engine_of(tiny, "eagle3", tmp_path) as engine:
        _, made = guesses(engine, [random_prompt(n, n) for n in (1, 6, 100)], max_tokens=12)
    assert_all_right(made, logits_of)


def test_a_head_draws_with_the_noise_of_the_token_that_it_guesses(tiny, tmp_path):
    """So hot that only the noise decides, and so the head is right wherever it has the token."""
    write_eagle3(tmp_path, tiny, "modelopt")
    with engine_of(tiny, "eagle3", tmp_path) as engine:
        generate(engine, [random_prompt(9, 0)], max_tokens=41, temperature=1e6)
        assert engine.speculator.kept_counts == [0, 0, 0, 10]


@pytest.mark.parametrize("family", MTP_FAMILIES)
def test_an_mtp_head_guesses_as_a_layer_of_its_family_does(tmp_path, family):
    logits_of = write_with_mtp(tmp_path, family)
    with engine_of(tmp_path, "mtp") as engine:
        assert_head_is_followed(engine, tmp_path, logits_of)


def test_a_quantised_mtp_head_guesses_as_its_widened_twin_does(tmp_path):
    write_with_mtp(tmp_path / "twin", "deepseek_v3")
    made = []
    for folder in quantise(tmp_path / "twin", "deepseek-fp8", ("lm_head", "head", "eh_proj")):
        with engine_of(folder, "mtp") as engine:
            made.append(guesses(engine, [random_prompt(9, 0)], max_tokens=8)[1])
    assert made[0] and made[0] == made[1]


@pytest.mark.parametrize("layout", ["original", "vllm"])
def test_medusas_heads_guess_as_their_layers_do(tiny, tmp_path, layout):
    logits_of = write_medusa(tmp_path, tiny, layout)
    with engine_of(tiny, "medusa", tmp_path) as engine:
        assert_guesses_right(engine, tiny, logits_of, random_prompt(41, 0), is_biased=False)


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"target_hidden_size": 128}, r"is for a model whose .* are \(128, 259\)"),
        ({"vocab_size": 300}, r"is for a model whose .* are \(64, 300\)"),
        ({"num_hidden_layers": 2}, "num_hidden_layers"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1, 3]}, "from 0 to 2"),
        ({"eagle_aux_hidden_state_layer_ids": "1"}, "from 0 to 2"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1]}, r"fc.weight is \(64, 192\)"),
        ({"draft_vocab_size": 100}, "d2t is"),
        ({"draft_vocab_size": "many"}, "draft_vocab_size"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ({"eagle_config": {"use_input_layernorm_in_first_layer": False}}, "use_input_layernorm"),
        ({"eagle_config": 3}, "eagle_config"),
    ],
)
def test_a_head_whose_configuration_does_not_fit_is_refused(tiny, tmp_path, changes, problem):
    write_eagle3(tmp_path, tiny, **changes)
    with pytest.raises(StartupError, match=f"cannot load spec_model .*{problem}"):
        engine_of(tiny, "eagle3", tmp_path).__enter__()


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda stored: stored.pop("fc.weight"), "has no tensor model.fc.weight"),
        (lambda stored: stored.update(mask_hidden=torch.ones(1)), "mask_hidden .* not supported"),
        (lambda stored: stored["d2t"].add_(VOCAB_SIZE), "d2t names tokens outside the vocabulary"),
    ],
)
def test_a_head_whose_tensors_do_not_fit_is_refused(tiny, tmp_path, change, problem):
    write_eagle3(tmp_path, tiny)
    stored = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    change(stored)
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=problem):
        engine_of(tiny, "eagle3", tmp_path).__enter__()


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_is_read_for_its_tensors_alone(tiny, tmp_path):
    write_eagle3(tmp_path, tiny, "eagle")
    path = tmp_path / "pytorch_model.bin"
    whole = path.read_bytes()
    torch.save({"fc.weight": MakesAFolder(tmp_path / "made")}, path)
    for content in (path.read_bytes(), whole[:5000], b"not a pickle"):
        path.write_bytes(content)
        with pytest.raises(StartupError, match="damaged, or holds more than named tensors"):
            engine_of(tiny, "eagle3", tmp_path).__enter__()
    assert not (tmp_path / "made").exists()


def test_the_wrong_method_for_a_head_is_named(tiny, tmp_path):
    write_eagle3(tmp_path / "eagle3", tiny)
    write_medusa(tmp_path / "medusa", tiny)
    for kind, other in (("eagle3", "medusa"), ("medusa", "eagle3")):
        for method in (None, other):
            with pytest.raises(StartupError, match=f"set --spec-method {kind}"):
                engine_of(tiny, method, tmp_path / kind).__enter__()


def test_a_model_without_an_mtp_head_says_so(tiny):
    with pytest.raises(StartupError, match="the checkpoint has no MTP head"):
        engine_of(tiny, "mtp").__enter__()


def test_a_head_guesses_for_a_target_that_frees_its_window(tmp_path):
    model, prompt = write_checkpoint(tmp_path / "model", "mistral-window"), random_prompt(70, 0)
    write_eagle3(tmp_path / "head", model)
    with engine_of(model, "eagle3", tmp_path / "head") as engine:
        (answer,) = generate(
            engine, [prompt], max_tokens=40, logit_bias=dict.fromkeys(ALLOWED, 100)
        )
        assert sum(engine.speculator.kept_counts[1:])
    assert_greedy(model, prompt, answer, ALLOWED)
