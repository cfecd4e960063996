import gc
import os
import signal
import sys

import hypothesis
import pytest

from splitserve.core.garbage import collect_seldom
from support.redis_server import RedisCluster, RedisServer

# A background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["UCX_NET_DEVICES"] = "lo"
# Idle threads of torch and NumPy would spin on the cores that other tests' processes need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
for name in [name for name in os.environ if name.startswith("SPLITSERVE_")]:
    del os.environ[name]
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
collect_seldom()

_LARGE_IMPORT_MODULES = 100
_frozen_modules = pytest.StashKey[int]()


def pytest_runtest_setup(item):
    """Hides what has been imported from the garbage collector.

    Each CPU runner collects as it starts, and a walk over torch and transformers takes longer
    than most tests.
    """
    stash = item.config.stash
    if len(sys.modules) > stash.get(_frozen_modules, 0) + _LARGE_IMPORT_MODULES:
        stash[_frozen_modules] = len(sys.modules)
        gc.collect()
        gc.freeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from support.checkpoints import write_checkpoint  # transformers takes seconds to import

    return str(write_checkpoint(tmp_path_factory.mktemp("tiny")))


@pytest.fixture
def unhurried_masks(monkeypatch):
    monkeypatch.setattr("splitserve.worker.grammars.DRAFT_MASKS_S", 60)


@pytest.fixture
def drafts_look_free(monkeypatch):
    """With true costs, whether a tiny model drafts at all would depend on the machine."""
    monkeypatch.setattr("splitserve.core.costs.StepCost.predict_ms", lambda *_: 1)
    for drafter in ("draft_model.ModelDrafter", "medusa.MedusaDrafter"):
        monkeypatch.setattr(f"splitserve.engine.speculation.{drafter}.cost_ms", lambda *_: 0)


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def shared_redis_cluster():
    with RedisCluster() as cluster:
        yield cluster


@pytest.fixture
def redis_cluster(shared_redis_cluster):
    """Empty. A test that harms a node makes its own, since a cluster takes seconds to form."""
    shared_redis_cluster.flush()
    return shared_redis_cluster


@pytest.fixture(params=["redis_server", "redis_cluster"])
def redis_url(request):
    return request.getfixturevalue(request.param).url
