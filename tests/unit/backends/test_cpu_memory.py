"""The CPU runner's memory: what it maps, and what it takes to be free."""

import psutil
import pytest

from splitserve.backends.cpu.memory import free_bytes, map_zeros


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)


def test_a_mapping_takes_no_memory_until_it_is_used():
    before = psutil.Process().memory_info().rss
    pages = map_zeros(1 << 30)
    assert psutil.Process().memory_info().rss - before < 64 << 20
    assert pages[-1] == 0


def test_the_limit_of_a_parent_cgroup_counts_and_file_cache_is_free(tmp_path):
    files = {"membership": "0::/pod/worker\n", "pod/worker/memory.max": "max\n"}
    files |= {"pod/memory.max": "1000\n", "pod/memory.current": "700\n"}
    write(tmp_path, files | {"pod/memory.stat": "anon 500\ninactive_file 150\n"})
    assert free_bytes(tmp_path, tmp_path / "membership") == 450


def test_a_version_1_cgroup_counts(tmp_path):
    files = {"membership": "5:cpu:/x\n4:memory:/docker/1\n", "memory/memory.stat": "rss 1\n"}
    files |= {"memory/memory.limit_in_bytes": "1000\n", "memory/memory.usage_in_bytes": "400\n"}
    write(tmp_path, files)
    assert free_bytes(tmp_path, tmp_path / "membership") == 600


def test_without_cgroups_the_machine_is_the_limit(tmp_path):
    available = psutil.virtual_memory().available
    assert free_bytes(tmp_path, tmp_path / "absent") == pytest.approx(available, rel=0.5)
