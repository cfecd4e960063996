import json

import pytest

from splitserve.tools.quality import command
from splitserve.tools.quality.measure import measure


@pytest.fixture
def prompt_file(tmp_path):
    def write(prompts):
        (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, prompts)))
        return path

    return write


@pytest.fixture
def compare(tiny, prompt_file, monkeypatch):
    """With both sides in this process, which saves the seconds that each takes to start."""
    monkeypatch.setattr(command, "measure_apart", measure)

    def run(prompts, candidate=(), baseline=(), model=tiny, **options):
        shared = f"model={model},device=cpu"
        sides = {"baseline": [shared, *baseline], "candidate": [shared, *candidate]}
        options = {"max_tokens": 12, "retrieval_contexts": 0, **sides, **options}
        return command.compare(command.QualityOptions(prompts=prompt_file(prompts), **options))

    return run
