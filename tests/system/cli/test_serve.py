"""`splitserve serve`, given vLLM's flags."""

import os

import openai
import pytest

from support.processes import Server, run


def test_a_vllm_line_starts_a_cluster_that_knows_each_name_and_key(tiny):
    line = "--port 0 --served-model-name big small --api-key first second --max-model-len 0.1k"
    line += " -tp 1 --dtype float --device cpu --enforce-eager --enable-prefix-caching"
    with Server("serve", tiny, *line.split(), "-sc", '{"method": "ngram"}') as server:
        server.wait_until_up()
        assert "Without effect here: --enforce-eager" in server.output
        assert [worker["role"] for worker in server.workers().values()] == ["colocated"]

        def api(key):
            return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)

        for key, name in (("first", "small"), ("second", "big")):
            with api(key) as client:
                listed = [(model.id, model.max_model_len) for model in client.models.list()]
                assert listed == [("big", 100), ("small", 100)]
                assert client.models.retrieve(name).id == name
                assert client.completions.create(model=name, prompt="Go").model == "big"
                with pytest.raises(openai.NotFoundError):
                    client.completions.create(model=str(tiny), prompt="Go")
        with api("third") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()


def test_a_line_that_cannot_be_honoured_gets_one_message_before_the_model_is_looked_for():
    done = run("serve", "./no-such-folder", "-pp", 2, "--enable-lora", "--host", "0.0.0.0")
    assert done.returncode == 1 and not done.stdout
    first, *lines = done.stderr.splitlines()
    assert first.startswith("error: nothing was started")
    assert [line.split()[0] for line in lines] == ["-pp:", "--enable-lora:", "--host"]


def test_the_hubs_client_looks_in_the_download_dir(tiny, tmp_path):
    repository = tmp_path / "models--org--only-here"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text("0" * 40)
    (repository / "snapshots").mkdir()
    (repository / "snapshots" / ("0" * 40)).symlink_to(tiny)
    line = ["org/only-here", "--download-dir", tmp_path, "--port", 0, "-tp", 3]
    done = run("serve", *line, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert "divide the model" in done.stderr  # which only its config.json can tell
