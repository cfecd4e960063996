import pytest

from splitserve.config import Config
from splitserve.launch.router import count

REDIS = {"redis_url": "redis://127.0.0.1"}


@pytest.mark.parametrize(
    ("settings", "cores", "cpu_limit", "memory_limit", "processes"),
    [
        ({}, 8, 8, "max", 1),
        ({"api_server_count": 1}, 8, 8, "max", 1),
        (REDIS, 2, None, "max", 2),
        (REDIS, 192, None, "max", 4),
        (REDIS, 192, 7.5, "max", 8),
        (REDIS, 192, 0.1, "max", 1),
        (REDIS, 192, 8, 3 << 30, 4),
        (REDIS, 192, 8, 1 << 28, 1),
        (REDIS | {"api_server_count": 6}, 2, 1, 1 << 28, 6),
    ],
)
def test_the_default_follows_the_cores_and_the_memory_that_are_given(
    monkeypatch, tmp_path, settings, cores, cpu_limit, memory_limit, processes
):
    (file := tmp_path / "memory.max").write_text(f"{memory_limit}\n")
    monkeypatch.setattr(count, "_MEMORY_LIMIT", file)
    monkeypatch.setattr(count, "usable_cores", lambda: range(cores))
    monkeypatch.setattr(count, "cpu_limit", lambda: cpu_limit)
    assert count.process_count(Config(**settings)) == processes
