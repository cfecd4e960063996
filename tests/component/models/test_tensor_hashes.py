"""The weights' digest keeps its value, and a restart reads no weights for it."""

import hashlib
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from splitserve.core.errors import StartupError
from splitserve.models import tensor_hashes
from splitserve.models.weights import SafetensorsWeights

TENSORS = {
    "a.weight": torch.arange(700_000.0),  # several reads
    "b.weight": torch.ones(3, 5, dtype=torch.bfloat16),
    "c.scalar": torch.tensor(2.0),
    "vision.weight": torch.ones(4),
}
SHARDS = {"a.weight": "2", "b.weight": "1", "c.scalar": "2", "vision.weight": "1"}


def digest_of(tensors):
    contents = (tensors[name].flatten().view(torch.uint8).numpy() for name in sorted(tensors))
    return hashlib.sha256(b"".join(hashlib.sha256(c).digest() for c in contents)).hexdigest()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A checkpoint in two shards, which are cached although they are small and new."""
    monkeypatch.setattr(tensor_hashes, "_SMALLEST_CACHED_BYTES", 0)
    monkeypatch.setattr(tensor_hashes, "_SETTLED_NS", -(10**9))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("HF_HOME", raising=False)
    for shard in "12":
        save_file({n: t for n, t in TENSORS.items() if SHARDS[n] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": SHARDS}))
    return tmp_path


@pytest.fixture
def hashed(monkeypatch):
    """The names of the tensors that have been read and hashed."""
    names, real = [], tensor_hashes._hash

    def recording(path, wanted):
        names.extend(wanted)
        return real(path, wanted)

    monkeypatch.setattr(tensor_hashes, "_hash", recording)
    return names


def test_a_restart_hashes_nothing_and_has_the_same_digest(folder, hashed):
    for _ in range(2):
        assert SafetensorsWeights(folder).digest() == digest_of(TENSORS)
        assert sorted(hashed) == sorted(TENSORS)


def test_a_changed_file_is_hashed_again_even_with_its_time_put_back(folder, hashed):
    SafetensorsWeights(folder).digest()
    before = (folder / "1").stat()
    changed = {"b.weight": TENSORS["b.weight"] * 2, "vision.weight": TENSORS["vision.weight"]}
    save_file(changed, folder / "new")
    while (folder / "1").stat().st_ctime_ns == before.st_ctime_ns:
        (folder / "1").write_bytes((folder / "new").read_bytes())
        os.utime(folder / "1", ns=(before.st_atime_ns, before.st_mtime_ns))
    hashed.clear()
    assert SafetensorsWeights(folder).digest() == digest_of(TENSORS | changed)
    assert sorted(hashed) == sorted(changed)


def test_a_file_that_was_just_written_is_not_cached(folder, monkeypatch):
    monkeypatch.setattr(tensor_hashes, "_SETTLED_NS", 10**12)
    assert SafetensorsWeights(folder).digest() == digest_of(TENSORS)
    assert not list(folder.glob("cache/**/*.json"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:50],
        lambda content: b"[]",
        lambda content: b"\xff\xfe\x00",
        lambda content: content[:-11] + b"00000000" + content[-3:],  # within the last hash
    ],
)
def test_a_damaged_entry_is_replaced(folder, hashed, damage):
    SafetensorsWeights(folder).digest()
    for entry in folder.glob("cache/splitserve/digests/*.json"):
        entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        assert SafetensorsWeights(folder).digest() == digest_of(TENSORS)
        assert len(hashed) == 2 * len(TENSORS)


def test_the_hubs_volume_keeps_the_hashes_when_the_home_is_lost(folder, hashed, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(folder / "models"))
    SafetensorsWeights(folder).digest()
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "another pod"))
    assert SafetensorsWeights(folder).digest() == digest_of(TENSORS)
    assert len(hashed) == len(TENSORS)


@pytest.mark.parametrize(("blocked", "passes"), [("HF_HOME", 1), ("XDG_CACHE_HOME", 2)])
def test_a_folder_that_cannot_be_written_only_costs_time(
    folder, hashed, monkeypatch, blocked, passes
):
    monkeypatch.setenv(blocked, str(folder / "1"))  # a file, which stops root as well
    for _ in range(2):
        assert SafetensorsWeights(folder).digest() == digest_of(TENSORS)
    assert len(hashed) == passes * len(TENSORS)


def test_workers_that_start_together_hash_a_shard_each(folder, hashed, monkeypatch):
    both_are_hashing, recording = threading.Barrier(2, timeout=30), tensor_hashes._hash

    def together(path, names):
        both_are_hashing.wait()
        return recording(path, names)

    monkeypatch.setattr(tensor_hashes, "_hash", together)
    with ThreadPoolExecutor(2) as workers:
        digests = set(workers.map(lambda _: SafetensorsWeights(folder).digest(), range(2)))
    assert digests == {digest_of(TENSORS)}
    assert sorted(hashed) == sorted(TENSORS)


def test_a_view_neither_hashes_nor_refuses_what_it_leaves_out(folder, hashed):
    text = {name: tensor for name, tensor in TENSORS.items() if name != "vision.weight"}
    view = SafetensorsWeights(folder).renamed(lambda n: f"model.{n}" if n in text else None)
    with pytest.raises(StartupError, match=r"tensor model\.a\.weight is not supported"):
        view.refuse_unread()
    for name, tensor in text.items():
        assert torch.equal(view.tensor(f"model.{name}", *tensor.shape), tensor)
    view.refuse_unread()
    assert view.digest() == digest_of(text)
    assert sorted(hashed) == sorted(text)
    assert SafetensorsWeights(folder).digest() == digest_of(TENSORS)
    assert sorted(hashed) == sorted(TENSORS)


def test_two_tensors_may_not_take_one_name(folder):
    with pytest.raises(StartupError, match=r"both b\.weight and vision\.weight"):
        SafetensorsWeights(folder).renamed(lambda name: name.partition(".")[2])
