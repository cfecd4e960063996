"""A prompt that is tokenised turn by turn has the ids of the whole."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

from splitserve.text import segments
from splitserve.text.segments import SegmentCache

END = "<end>"
PARTS = [END, "<e", "nd>", "<", ">", "a", "b", " ", "\n", "e\u0301", "<x>"]
# The token that ends a turn, and another added token. Only the first two allow a cut.
ADDED = {
    "plain": (AddedToken(END, normalized=False), "<x>"),
    "strips to the right": (AddedToken(END, normalized=False, rstrip=True), "<x>"),
    "strips to the left": (AddedToken(END, normalized=False, lstrip=True), "<x>"),
    "a single word": (AddedToken(END, normalized=False, single_word=True), "<x>"),
    "normalised": (AddedToken(END, normalized=True), "<x>"),
    "inside another": (AddedToken(END, normalized=False), f"a{END}b"),
    "overlapping another": (AddedToken(END, normalized=False), "a<e"),
}


def backend_of(spacing, end, other):
    pieces = ["<unk>", *"<>endabx▁\né\u0301", "▁a", "ab", "a▁", "▁▁", "▁<"]
    backend = tokenizers.Tokenizer(models.Unigram([(piece, -1) for piece in pieces], unk_id=0))
    if spacing == "by the normaliser":
        steps = [normalizers.NFC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=spacing, split=False)
    backend.add_tokens([end, AddedToken(other, normalized=False, rstrip=True)])
    return backend


class Encoder:
    def __init__(self, backend):
        self.backend, self.tokenised = backend, []
        self.cache = SegmentCache(backend.get_added_tokens_decoder(), [backend.token_to_id(END)])

    def __call__(self, text, salt=""):
        def encode_all(texts, _):
            self.tokenised = texts
            return [encoding.ids for encoding in self.backend.encode_batch(texts)]

        return self.cache.encode(text, salt, encode_all).tolist()


@pytest.mark.parametrize("spacing", ["first", "always", "never", "by the normaliser"])
@pytest.mark.parametrize("added", ADDED)
@settings(max_examples=40)
@given(st.lists(st.lists(st.sampled_from([*PARTS, END, f"a{END}b"])).map("".join), max_size=5))
def test_the_ids_are_those_of_the_whole(spacing, added, turns):
    encode, text = Encoder(backend_of(spacing, *ADDED[added])), ""
    for turn in turns:
        text += turn
        assert encode(text) == encode.backend.encode(text).ids


@pytest.fixture
def encode():
    return Encoder(backend_of("first", *ADDED["plain"]))


def test_only_new_turns_are_tokenised_and_only_one_salt_shares_them(encode):
    encode(f"a{END}b{END}ab")
    encode(later := f"a{END}b{END}abb{END}aa")
    assert encode.tokenised == [f"{END}abb", f"{END}aa"]
    encode(later, "another tenant")
    assert "".join(encode.tokenised) == later


def test_the_turns_that_were_used_longest_ago_are_forgotten(encode, monkeypatch):
    monkeypatch.setattr(segments, "_MAX_BYTES", 1000)
    for length in range(1, 20):
        encode(f"a{END}{'b' * length}")
    encode(f"a{END}b{END}{'b' * 19}")
    assert encode.tokenised == [f"{END}b"]
