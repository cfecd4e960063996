"""The desired roles, in the key-value store of Ray's head: they last as long as the workers do."""

import json
from typing import NamedTuple

import ray
from ray.experimental import internal_kv

from splitserve.config import Config, Role
from splitserve.config.roles import Counts, count_roles, reassign, resumed_counts
from splitserve.core.errors import StartupError

_VERSION = 1
_SPACE = "splitserve"


class Stored(NamedTuple):
    roles: dict[str, Role]  # by worker, apart from those of pools
    configured: Counts  # at the time


def resumed_roles(stored: Stored | None, config: Config) -> dict[str, Role]:
    roles, configured = stored or ({}, {})
    counts = resumed_counts(count_roles(roles.values()), configured, config)
    return reassign(roles, counts, config.ranks)


def load_roles() -> Stored | None:
    if not (text := internal_kv._internal_kv_get(_key(), namespace=_SPACE)):
        return None
    values = json.loads(text)
    if (version := values["version"]) != _VERSION:
        raise StartupError(
            f"the roles stored in Ray have version {version}; this release reads {_VERSION}"
        )
    return Stored(values["roles"], values["configured"])


def save_roles(stored: Stored) -> None:
    text = json.dumps({"version": _VERSION, **stored._asdict()})
    internal_kv._internal_kv_put(_key(), text.encode(), namespace=_SPACE)


def forget_roles() -> None:
    internal_kv._internal_kv_del(_key(), namespace=_SPACE)


def _key() -> bytes:
    return f"roles/{ray.get_runtime_context().namespace}".encode()
