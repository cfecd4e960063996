import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from splitserve.text.detokenizer import Detokenizer, StopStrings, WholeTexts
from support.checkpoints import byte_tokenizer

BYTES = byte_tokenizer().backend_tokenizer


def sentencepiece_like():
    vocab = [f"<0x{i:02X}>" for i in range(256)] + ["▁", "a", "b", "▁a", "▁b"]
    model = models.BPE(
        {t: i for i, t in enumerate(vocab)}, [("▁", "a"), ("▁", "b")], byte_fallback=True
    )
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return tokenizer


def ids_of(text, backend=BYTES):
    return backend.encode(text, add_special_tokens=False).ids


def stream(ids, stops=(), backend=BYTES, prompt=()):
    detokenizer, finder, pieces = Detokenizer(backend, prompt, {}), StopStrings(stops, False), []
    for token in ids:
        pieces.append(finder.push(detokenizer.push(token)))
        if finder.found:
            return pieces
    return [*pieces, finder.push(detokenizer.flush(), is_last=True)]


@pytest.mark.parametrize("backend", [BYTES, sentencepiece_like()])
def test_no_piece_holds_part_of_a_character(backend):
    text = "a 👩‍👩‍👧 b 你好，世界 🇯🇵 é"  # noqa: RUF001
    pieces = stream(ids_of(text, backend), backend=backend)
    assert "".join(pieces) == text
    assert not any("\ufffd" in piece for piece in pieces)


@given(st.lists(st.integers(0, 258), max_size=40), st.text(max_size=4))
def test_any_tokens_stream_to_what_they_decode_to(ids, prompt):
    assert "".join(stream(ids, prompt=ids_of(prompt))) == BYTES.decode(ids)


@pytest.mark.parametrize("backend", [BYTES, sentencepiece_like()])
@given(st.lists(st.lists(st.integers(0, 260), max_size=3)), st.text(max_size=4), st.booleans())
def test_a_run_gives_the_text_of_its_tokens_one_by_one(backend, runs, prompt, skips_special):
    apart, together = (
        Detokenizer(backend, ids_of(prompt, backend), {}, skips_special) for _ in range(2)
    )
    whole_texts = WholeTexts(backend)
    for run in runs:
        assert together.push_all(run, whole_texts) == "".join(map(apart.push, run))
    assert together.flush() == apart.flush()


@given(
    st.text("ab你🙂", max_size=20), st.lists(st.text("ab你🙂", min_size=1, max_size=3), max_size=3)
)
def test_the_text_ends_before_the_first_stop_string_to_appear(text, stops):
    expected = text
    for end in range(len(text) + 1):
        if found := [text[:end].index(stop) for stop in stops if stop in text[:end]]:
            expected = text[: min(found)]
            break
    assert "".join(stream(ids_of(text), stops)) == expected


def test_only_a_possible_stop_string_is_held_back():
    assert stream(ids_of("xENxEN"), ["END"]) == ["x", "", "", "ENx", "", "", "EN"]


def test_a_word_after_the_prompt_keeps_its_space():
    backend = sentencepiece_like()
    assert "".join(stream(ids_of("b", backend), (), backend, ids_of("a", backend))) == " b"


def test_a_prompt_that_ends_inside_a_character_is_not_repeated():
    assert "".join(stream(ids_of("ok"), prompt=ids_of("ab🙂")[:-1])) == "ok"


def test_an_invalid_byte_after_a_whole_character_does_not_end_the_stream():
    text = "".join(stream([*"你".encode(), 0xFF, 257, 258], backend=sentencepiece_like()))
    assert text == "你\ufffdab"
