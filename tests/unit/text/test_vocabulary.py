"""The ids are those of the model's own files, whichever class its settings name."""

import json
import sys

import pytest
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from splitserve.core.errors import StartupError
from splitserve.text.vocabulary import end_token_ids, load_tokenizer

TEXTS = [
    "Steps:\n\n1. Mix 12345 eggs.\n",
    " the fox's den(x =  12)",
    "<s>café e\u0301 你好</s> the",
]
SPECIAL = ["<unk>", "<s>", "</s>"]


def byte_level(*steps):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    return tokenizer


def with_a_pattern_of_its_own():
    split = pre_tokenizers.Split(Regex(r"\d{1,3}| ?[^\s\d]+\n*|\s+"), "isolated")
    return byte_level(split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))


def like_smollm():
    digits = pre_tokenizers.Digits(individual_digits=True)
    return byte_level(digits, pre_tokenizers.ByteLevel(add_prefix_space=False))


def like_sentencepiece():
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "t", "▁t"]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "t")], byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return tokenizer


def write(folder, tokenizer, family, named, **settings):
    tokenizer.save(str(folder / "tokenizer.json"))
    settings |= {"tokenizer_class": named, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": family}))


def ids(backend):
    return [backend.encode(text).ids for text in [*TEXTS, "a<extra>"]]


@pytest.mark.parametrize(
    ("make", "family", "named"),
    [
        (with_a_pattern_of_its_own, "llama", "LlamaTokenizerFast"),
        (with_a_pattern_of_its_own, "llama", "GPT2Tokenizer"),
        (with_a_pattern_of_its_own, "qwen2", "PreTrainedTokenizerFast"),
        (with_a_pattern_of_its_own, "qwen3", "LlamaTokenizerFast"),
        (with_a_pattern_of_its_own, "qwen3", "Qwen2Tokenizer"),
        (like_sentencepiece, "llama", "GPT2Tokenizer"),
        (like_sentencepiece, "qwen2", "LlamaTokenizer"),
    ],
)
def test_tokenizer_json_is_loaded_as_it_is(tmp_path, make, family, named):
    write(tmp_path, original := make(), family, named)
    backend = load_tokenizer(tmp_path).backend_tokenizer
    assert ids(backend) == ids(original)
    assert backend.decode_batch(ids(original)) == original.decode_batch(ids(original))


@pytest.mark.parametrize(
    ("make", "family", "named"),
    [
        (like_sentencepiece, "llama", "LlamaTokenizer"),
        (like_sentencepiece, "mistral", "LlamaTokenizer"),
        (like_smollm, "llama", "GPT2Tokenizer"),
        (with_a_pattern_of_its_own, "llama", "PreTrainedTokenizerFast"),
    ],
)
@pytest.mark.parametrize("settings", [{}, {"legacy": True, "add_bos_token": True}])
def test_a_class_that_suits_its_file_gives_the_ids_of_transformers(
    tmp_path, make, family, named, settings
):
    size = (original := make()).get_vocab_size()
    added = {size: {"content": "<extra>", "special": True}}
    write(tmp_path, original, family, named, added_tokens_decoder=added, **settings)
    found = ids(load_tokenizer(tmp_path).backend_tokenizer)
    assert found == ids(transformers.AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer)
    assert found[-1][-1] == size


def test_a_vocabulary_and_merges_do_without_tokenizer_json(tmp_path):
    original = byte_level(pre_tokenizers.ByteLevel(add_prefix_space=False))
    write(tmp_path, original, "llama", "GPT2Tokenizer")
    (tmp_path / "tokenizer.json").unlink()
    original.model.save(str(tmp_path))
    assert ids(load_tokenizer(tmp_path).backend_tokenizer) == ids(original)
    (tmp_path / "merges.txt").unlink()
    with pytest.raises(StartupError, match=r"merges\.txt does not exist"):
        load_tokenizer(tmp_path)


def test_a_tokenizer_that_garbles_text_is_refused(tmp_path):
    (broken := with_a_pattern_of_its_own()).decoder = decoders.Metaspace()
    write(tmp_path, broken, "llama", "PreTrainedTokenizerFast")
    with pytest.raises(StartupError, match=r"tokenizer\.json does not give back.*Ġ"):
        load_tokenizer(tmp_path)


def test_a_sentencepiece_file_alone_names_the_package_that_reads_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    write(tmp_path, like_sentencepiece(), "llama", "LlamaTokenizer")
    (tmp_path / "tokenizer.json").rename(tmp_path / "tokenizer.model")
    with pytest.raises(StartupError, match=r"tokenizer\.model.*pip install sentencepiece"):
        load_tokenizer(tmp_path)


def test_settings_that_transformers_cannot_read_are_named(tmp_path):
    write(tmp_path, like_smollm(), "llama", "GPT2Tokenizer")
    (file := tmp_path / "tokenizer_config.json").write_text(file.read_text(), "utf-8-sig")
    with pytest.raises(StartupError, match=r"tokenizer_config\.json: .*BOM"):
        load_tokenizer(tmp_path)


def test_a_multimodal_models_end_ids_may_be_in_its_text_part(tmp_path):
    write(tmp_path, like_smollm(), "llava", "PreTrainedTokenizerFast")
    config = {"model_type": "llava", "text_config": {"eos_token_id": [7, 9]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert end_token_ids(tmp_path, load_tokenizer(tmp_path)) == [2, 7, 9]
