"""A model that would not load gets one line, and downloads no weights."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from splitserve.core.errors import StartupError
from splitserve.models import dead_downloads
from splitserve.models.checkpoint import fetch_checkpoint
from support.checkpoints import write_checkpoint
from support.draft_heads import write_eagle3
from support.quantised_checkpoints import edit_config
from support.waiting import until

COMMIT = "a" * 40
INDEX, WHOLE = "model.safetensors.index.json", "model.safetensors"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
# The hub's client reads its variables as it is imported.
FETCH = """
import sys
from splitserve.cli.lifetime import without_torch
without_torch()
from splitserve.models.checkpoint import fetch_checkpoint
from splitserve.core.errors import StartupError
from splitserve.models import dead_downloads
dead_downloads._QUIET_S = 0
for name in sys.argv[1:]:
    try:
        print(fetch_checkpoint(f"org/{name}", None))
    except StartupError as error:
        print(error)
"""
LOAD = """
import sys
from splitserve.config import Config
from splitserve.models import tensor_hashes
from splitserve.models.checkpoint import fetch_description
from splitserve.text.tokenizer import Tokenizer
from splitserve.worker.loading import load_engine
from splitserve.worker.slot import WorkerSlot
tensor_hashes._SMALLEST_CACHED_BYTES = 0  # as for real weights, whose hashes go under HF_HOME
for model in sys.argv[1:]:
    Tokenizer(fetch_description(model, None))  # all that a router reads
    config = Config(model=model, device="cpu", dtype="float32", kv_blocks=8)
    load_engine(config, WorkerSlot(id="w", role="decode", neighbours=64), lambda _: None)
    print("loaded")
"""


class FakeHub(BaseHTTPRequestHandler):
    """Serves the folders under `server.root`."""

    def do_HEAD(self):
        path, body = self.path.partition("?")[0], None
        folder = self.server.root / path.partition("/org/")[2].partition("/")[0]
        files = {file.name: file.read_bytes() for file in folder.glob("*") if file.is_file()}
        if "/resolve/" in path:
            body = files.get(path.rpartition("/")[2])
        elif path.endswith(f"/tree/{COMMIT}"):
            tree = [{"type": "file", "path": n, "size": len(b), "oid": n} for n, b in files.items()]
            body = json.dumps(tree).encode()
        elif "/revision/" in path:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "org/model", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        return body or b""

    def do_GET(self):
        body = self.do_HEAD()
        if self.path.endswith(".safetensors") and self.server.stalls:
            self.server.stalls -= 1
            self.wfile.write(body[: len(body) // 2])
            self.server.released.wait()
            body = body[len(body) // 2 :]
        with contextlib.suppress(ConnectionError):  # its client may have been killed
            self.wfile.write(body)

    def log_message(self, *_):
        self.server.paths.append(self.path)


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHub) as server:
        server.root, server.paths = tmp_path, []
        server.stalls, server.released = 0, threading.Event()  # so many weights stop halfway
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


def environment(hub):
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "127.0.0.1"}
    env |= {"HF_HUB_DOWNLOAD_TIMEOUT": "600"}  # or a stalled download would start again
    return env | {"HF_HOME": str(hub.root / "cache"), "TRANSFORMERS_VERBOSITY": "error"}


def fetch(hub, *names, script=FETCH, wrapper=()):
    command = [*wrapper, sys.executable, "-c", script, *names]
    done = subprocess.run(command, env=environment(hub), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().splitlines(), done.stderr.decode()


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("sharded"), "llama3")


@pytest.fixture
def folder(sharded, tmp_path):
    return shutil.copytree(sharded, tmp_path / "model")


def shards(folder):
    return sorted(folder.glob("model-*.safetensors"))


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def edit_index(folder, change):
    index = json.loads((folder / INDEX).read_text())
    (folder / INDEX).write_text(json.dumps({"weight_map": change(index["weight_map"])}))


def refusal(folder):
    with pytest.raises(StartupError) as error:
        fetch_checkpoint(str(folder), None)
    (line,) = str(error.value).replace(str(folder), "FOLDER").splitlines()
    return line


def test_a_model_is_downloaded_under_one_progress_bar(hub, folder):
    (first, again), shown = fetch(hub, "model", "model")
    assert first == again and contents(first) == contents(folder)
    assert shown.count("\n") == 1
    drawings = shown.strip().split("\r")
    assert all(drawing.startswith("Downloading weights") for drawing in drawings)
    assert "100%" in drawings[-1]


def test_a_head_downloads_one_file_of_weights_and_then_needs_no_hub(hub, tiny):
    head = hub.root / "head"
    write_eagle3(head, tiny)
    wanted = contents(head)
    (head / "pytorch_model.bin").write_bytes(b"the same weights again")
    script = FETCH.replace("fetch_checkpoint", "fetch_drafter").replace("None", "'eagle3'")
    (first,), _ = fetch(hub, "head", script=script)
    assert contents(first) == wanted
    hub.paths.clear()
    assert fetch(hub, "head", script=script)[0] == [first] and not hub.paths


def partial_files(hub):
    return set((hub.root / "cache").rglob("*.incomplete"))


def start_fetch(hub, name):
    command = [sys.executable, "-c", FETCH, name]
    return subprocess.Popen(command, env=environment(hub), stdout=subprocess.PIPE)


@contextlib.asynccontextmanager
async def stalled_download(hub, name):
    before = partial_files(hub)
    hub.stalls = 1
    with start_fetch(hub, name) as process:
        try:
            await until(lambda: not hub.stalls and partial_files(hub) - before, 180)
            yield process
        finally:
            process.kill()


async def test_a_download_removes_what_killed_ones_left_and_spares_a_live_one(hub, tiny):
    for name in ("live", "killed"):
        shutil.copytree(tiny, hub.root / name)
    async with stalled_download(hub, "live") as live:
        growing = partial_files(hub)
        for _ in range(2):
            async with stalled_download(hub, "killed"):
                pass
            assert len(partial_files(hub) - growing) == 1
        (fetched,), _ = fetch(hub, "killed")
        assert contents(fetched) == contents(tiny) and partial_files(hub) == growing
        hub.released.set()
        assert contents(live.communicate()[0].decode().strip()) == contents(tiny)
    assert not partial_files(hub)


def test_a_file_that_grows_is_spared_where_locks_do_not_cross_machines(monkeypatch, tmp_path):
    file = tmp_path / "models--org--model/blobs/etag.0123abcd.incomplete"
    file.parent.mkdir(parents=True)
    file.touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("time.sleep", lambda _: file.write_text("more"))
    dead_downloads.remove_dead_downloads()
    assert file.exists()
    monkeypatch.setattr("time.sleep", lambda _: None)
    dead_downloads.remove_dead_downloads()
    assert not file.exists()


def test_a_model_loads_from_a_read_only_volume_as_a_folder_and_as_a_cache(hub, tiny):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("may not make a mount namespace")
    script = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"'
    read_only = [*unshare, "sh", "-c", script, str(hub.root)]
    for name in ("model", "absent"):
        shutil.copytree(tiny, hub.root / name)
    fetch(hub, "model")
    hub.paths.clear()
    lines, _ = fetch(hub, str(hub.root / "model"), "org/model", script=LOAD, wrapper=read_only)
    assert lines == ["loaded", "loaded"] and not hub.paths
    (line,), _ = fetch(hub, "absent", wrapper=read_only)
    assert line.endswith("does not hold all of it, and cannot be written (Read-only file system)")


def test_what_will_be_refused_downloads_no_weights(hub, tiny, sharded):
    expected = {}

    def repository(named, source=tiny):
        name = f"model{len(expected)}"
        expected[name] = named
        return shutil.copytree(source, hub.root / name)

    edit_config(repository("model_type 'home_made'"), model_type="home_made")
    edit_config(repository("quant_method 'hqq'"), quantization_config={"quant_method": "hqq"})
    (repository("tokenizer.json") / "tokenizer.json").write_text('{"model": ')
    (repository("hf_quant_config.json") / "hf_quant_config.json").write_text('{"quant_algo": 1}')
    (weights := repository("pytorch_model.bin") / WHOLE).rename(
        weights.with_name("pytorch_model.bin")
    )
    (weights := repository("GGUF") / WHOLE).rename(weights.with_name("q4.gguf"))
    weights.with_name("tokenizer.json").unlink()
    shards(repository(f"{INDEX}.*missing", sharded))[-1].unlink()
    shutil.copy(Path(tiny) / WHOLE, repository(f"both {WHOLE} and .*{INDEX}", sharded))
    scale = {"model.layers.0.mlp.up_proj.weight_scale": shards(sharded)[0].name}
    edit_index(repository("no quantization_config", sharded), lambda names: names | scale)

    lines, shown = fetch(hub, *expected)
    for named, line in zip(expected.values(), lines, strict=True):
        assert re.search(named, line)
    assert not [path for path in hub.paths if path.endswith((".safetensors", ".bin", ".gguf"))]
    assert shown == ""


DAMAGE = {
    "LFS pointer": lambda file: file.write_text(POINTER),
    "is a link to": lambda file: (file.unlink(), file.symlink_to("../../blobs/gone")),
    "is empty": lambda file: file.write_bytes(b""),
    "cut short|cannot read": lambda file: file.write_bytes(file.read_bytes()[:-20]),
}
FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
FILES += ["chat_template.jinja", INDEX, "model-00002-*"]


@pytest.mark.parametrize("cause", DAMAGE)
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_named(folder, name, cause):
    (file,) = folder.glob(name)
    DAMAGE[cause](file)
    line = refusal(folder)
    assert f"FOLDER/{file.name}" in line and re.search(cause, line)


def test_files_that_are_not_read_may_be_damaged(folder):
    for name in ("tokenizer.model", "pytorch_model.bin", "consolidated.safetensors"):
        (folder / name).write_text(POINTER)
    (folder / "vocab.json").symlink_to("gone")
    assert fetch_checkpoint(str(folder), None) == folder


def test_an_index_beside_newer_whole_weights_is_named(folder, tiny):
    shutil.copy(Path(tiny) / WHOLE, folder)
    assert re.search(f"both {WHOLE} and .*{INDEX}", refusal(folder))
    for shard in shards(folder):
        shard.unlink()
    assert re.search(f"{INDEX}.*model-00001.*delete the stale index", refusal(folder))


def test_an_index_that_leaves_out_a_shard_is_named(folder):
    last = shards(folder)[-1].name
    edit_index(folder, lambda names: {n: shard for n, shard in names.items() if shard != last})
    assert re.search(f"{INDEX}.*stale.*{last}", refusal(folder))


def test_an_index_of_other_shards_is_named(folder):
    tensors = load_file(shard := shards(folder)[0])
    del tensors["model.embed_tokens.weight"]
    save_file(tensors, shard)
    assert f"{INDEX} is stale: {shard.name} has no model.embed_tokens" in refusal(folder)


def test_a_missing_or_malformed_index_is_named(folder):
    edit_index(folder, list)
    assert f"{INDEX}: weight_map" in refusal(folder)
    (folder / INDEX).unlink()
    assert f"but no {INDEX}" in refusal(folder)
