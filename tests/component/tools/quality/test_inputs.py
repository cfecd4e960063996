import shutil
from pathlib import Path

import pytest

from benchmarks.cpu.texts import EDITS
from splitserve.core.errors import SplitserveError
from splitserve.text.tokenizer import Tokenizer
from splitserve.tools.quality import command
from splitserve.tools.quality.retrieval import Haystack
from splitserve.tools.quality.sides import read_settings
from support.checkpoints import BOS, EOS, write_checkpoint


class LoadedError(Exception):
    pass


@pytest.fixture
def check(compare, monkeypatch):
    """Goes only as far as the first load."""

    def load(*_):
        raise LoadedError

    monkeypatch.setattr(command, "measure_apart", load)
    return compare


def rewritten(model, folder, name, old, new):
    shutil.copytree(model, folder)
    text = (folder / name).read_text()
    assert old in text
    (folder / name).write_text(text.replace(old, new))
    return f"model={folder}"


def test_later_settings_win_and_all_win_over_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("SPLITSERVE_MODEL", "from-variable")
    monkeypatch.setenv("SPLITSERVE_BLOCK_SIZE", "32")
    (file := tmp_path / "side.yaml").write_text("model: from-file\ndtype: float16\n")
    config = read_settings([str(file), "dtype=float32, kv-cache-dtype = int8,revision=a,b"])
    assert (config.model, config.dtype, config.block_size) == ("from-file", "float32", 32)
    assert (config.kv_cache_dtype, config.revision) == ("int8", "a,b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": []}, "holds no prompt"),
        (
            {"prompts": ["a", "b" * 511]},
            "line 2: the prompt has 512 tokens, and the baseline holds",
        ),
        ({"candidate": ["max_model_len=6"]}, "has 6 tokens, and the candidate holds 6 with"),
        ({"candidate": ["quantisation=int8"]}, "candidate: unknown .* did you mean quantization"),
        ({"baseline": ["dtype=fp32"]}, "baseline: dtype: Input should be 'auto', 'float32'"),
        ({"candidate": ["dtype="]}, "candidate: dtype has no value"),
        ({"candidate": ["int8"]}, "'int8' is neither a YAML file nor key=value"),
        ({"candidate": ["tensor_parallel_size=3"]}, "candidate: .* these do: 1, 2, 4"),
        ({"candidate": ["kv_cache_dtype=fp8"]}, "candidate: .* 8-bit KV on the CPU is int8"),
        ({"retrieval_lengths": [400]}, "no use when --retrieval-contexts is 0"),
        ({"retrieval_contexts": 1, "retrieval_lengths": [513]}, "is 513; .* which is 512"),
        ({"retrieval_contexts": 1, "retrieval_lengths": [9]}, "is 9; it can be from"),
        ({"retrieval_contexts": 1, "baseline": ["max_model_len=64"]}, "retrieval needs"),
    ],
)
def test_bad_input_is_refused_before_a_model_loads(check, options, message):
    with pytest.raises(SplitserveError, match=message):
        check(**{"prompts": ["Hello"], **options})


def test_a_candidate_that_cannot_be_compared_is_refused_first(check, tiny, tmp_path):
    wider = write_checkpoint(tmp_path / "wider", vocab_size=300)
    renamed = rewritten(tiny, tmp_path / "renamed", "tokenizer.json", "<pad>", "<gap>")
    bare = shutil.copytree(tiny, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    for setting, message in {
        f"model={wider}": "differ .259 tokens against 300",
        renamed: "differ .their ids stand for other tokens",
        f"model={bare}": "candidate: .* has no model.safetensors",
    }.items():
        with pytest.raises(SplitserveError, match=message):
            check(["Hello"], [setting])


def test_a_disk_too_small_for_the_logits_is_found_first(check, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=12 * 259 * 4 - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(SplitserveError, match="lower --max-tokens or set TMPDIR"):
        check(["Hello"])


def test_differences_that_are_not_measured_get_a_warning(check, tiny, tmp_path, capsys):
    template = rewritten(tiny, tmp_path / "other", "chat_template.jinja", "assistant", "bot")
    for setting, message in {
        "dtype=float32,spec_method=ngram": "the two sides are the same",
        "prefill_tensor_parallel_size=2": "its prefill workers' size of 2 is not",
        template: "writes these prompts differently",
    }.items():
        with pytest.raises(LoadedError):
            check([{"messages": [{"role": "user", "content": "Hi"}]}], [setting])
        assert message in capsys.readouterr().err


def test_facts_lie_at_their_depths_in_the_given_text(tiny):
    tokenizer = Tokenizer(Path(tiny))
    haystack = Haystack([f"{EDITS[3]}</s>"], tokenizer)
    assert haystack.lengths([5, 400, 5000], [999], 4096)[1:] == [400, 999, 4088]
    trials = list(haystack.trials(2000, 2, seed=1))
    assert len({trial.code for trial in trials}) == 10
    for _, depth, prompt, code in trials:
        text = tokenizer.decode(prompt)
        assert 1990 < len(prompt) <= 2000
        assert (prompt.count(BOS), prompt.count(EOS), text.count(code)) == (1, 0, 1)
        fact = text.rpartition("? ")[2] + f" {code}.\n\n"
        assert text.index(fact) / len(text) == pytest.approx(depth, abs=0.03)
        assert text.partition(fact)[2][0].isspace()
        assert "knead the dough" in text
    assert trials == list(haystack.trials(2000, 2, seed=1)) != list(haystack.trials(2000, 2, 2))
