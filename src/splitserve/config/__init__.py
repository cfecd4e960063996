"""The one typed configuration, from flags, `SPLITSERVE_*` variables and a YAML file.

To add a setting, add a field to its subject's class, and run `make reference`.
"""

import hashlib
import hmac
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from pydantic import ConfigDict, ValidationError, model_validator

from splitserve.config import chat, cluster, engine, responses, routing, security
from splitserve.config.cluster import NO_GENERATOR, Pool
from splitserve.config.fields import Trait, is_blank
from splitserve.config.security import Tenant
from splitserve.config.sources import flag_name, from_file, from_variables, variable_name
from splitserve.core.errors import StartupError
from splitserve.core.roles import ROLES, WORKER_GROUP, Role, Shape

__all__ = [
    "NO_GENERATOR",
    "WORKER_SETTINGS",
    "Config",
    "Pool",
    "Role",
    "SettingError",
    "Shape",
    "Tenant",
    "load_config",
]


# pydantic orders the fields from the last base to the first. A worker's version is a digest of
# its settings in that order, so to reorder them would restart every worker on an upgrade.
class Config(
    security.SecuritySettings,
    cluster.TelemetrySettings,
    cluster.RolloutSettings,
    cluster.AddressSettings,
    engine.SpeculationSettings,
    engine.CacheSettings,
    engine.EngineSettings,
    cluster.TimeoutSettings,
    routing.HandoffSettings,
    routing.RoutingSettings,
    cluster.WorkerCountSettings,
    responses.ResponseSettings,
    chat.ChatSettings,
    engine.ModelSettings,
):
    """Every setting under its flat name, and the rules that span several subjects."""

    model_config = ConfigDict(defer_build=False)

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def cluster_id(self) -> str:
        """Tells apart clusters on one Redis, if they differ in their secret or model's name."""
        secret, name = (self.cluster_secret or "").encode(), f"cluster of {self.model_name}"
        return hmac.digest(secret, name.encode(), "sha256")[:8].hex()

    @property
    def model_names(self) -> tuple[str, ...]:
        """All that clients may use. Replies have the first."""
        return tuple(dict.fromkeys((self.model_name, *self.model_aliases)))

    @property
    def version(self) -> str:
        names = WORKER_SETTINGS - _SECRETS - {"canary"}
        settings = self.model_dump_json(include=names, exclude_defaults=True)
        return self.config_version or hashlib.sha256(settings.encode()).hexdigest()[:10]

    def ranks(self, role: Role) -> int:
        """How many ranks a worker in that role has."""
        by_role = {
            "prefill": self.prefill_tensor_parallel_size,
            "decode": self.decode_tensor_parallel_size,
        }
        return by_role.get(role) or self.tensor_parallel_size

    def for_pool(self, name: str) -> "Config":
        """The settings of that pool's workers. An empty name stands for the workers in no pool."""
        if not name:
            return self
        own = self.pools[name].model_dump(include=set(Config.model_fields), exclude_none=True)
        if own.keys() & {"spec_method", "spec_model"}:
            inherits = own.get("spec_method") in engine.WITH_SPEC_MODEL
            own = {"spec_method": None, "spec_model": self.spec_model if inherits else None} | own
        return self.model_copy(update=own)

    def to_environment(self) -> dict[str, str]:
        return {
            variable_name(key): json.dumps(value) if isinstance(value, dict | tuple) else str(value)
            for key, value in self.model_dump(exclude_defaults=True).items()
        }

    @model_validator(mode="after")
    def _workers_can_start(self) -> Self:
        self._check_worker()
        for name in self.pools:
            try:
                if name in ROLES:
                    raise ValueError("that is the name of a role; choose another")
                if name == WORKER_GROUP:
                    raise ValueError("the workers of no pool have that name; choose another")
                self.for_pool(name)._check_worker()
            except ValueError as error:
                raise ValueError(f"pools.{name}: {error}") from None
        return self

    def _check_worker(self) -> None:
        if self.kv_blocks and self.kv_blocks < self.min_kv_blocks:
            raise ValueError(
                f"the KV pool is too small: kv_blocks is {self.kv_blocks:,}, and one request may "
                f"need {self.min_kv_blocks:,}; raise --kv-blocks or lower --max-model-len"
            )
        if self.require_rdma and self.transport == "grpc":
            raise ValueError("require_rdma is set, and transport is grpc, which has no RDMA")
        if self.spec_method in engine.WITH_SPEC_MODEL and not self.spec_model:
            raise ValueError(f"spec_method is {self.spec_method}, so spec_model must name one")
        if self.spec_model and self.spec_method not in (None, *engine.WITH_SPEC_MODEL):
            raise ValueError(f"spec_method is {self.spec_method}, which has no use for spec_model")


WORKER_SETTINGS = Config.names_with(Trait.WORKER)
_SECRETS = Config.names_with(Trait.SECRET)
_GUARDS = Config.names_with(Trait.GUARD)


class SettingError(StartupError):
    """`setting` is the one whose value is wrong. It is empty if several disagree."""

    def __init__(self, message: str, setting: str = "") -> None:
        super().__init__(message)
        self.setting = setting


def load_config(
    flags: Mapping[str, object], file: Path | None = None, environ: Mapping[str, str] = os.environ
) -> Config:
    """Flags win over variables, and variables over the file."""
    in_file = from_file(file, Config.model_fields) if file else {}
    variables = from_variables(environ, Config.model_fields)
    flags = {key: value for key, value in flags.items() if value is not None}
    values = {key: value for key, value in in_file.items() if value is not None or key in _GUARDS}
    values |= {key: value for key, value in variables.items() if value or key in _GUARDS}
    values |= flags

    def blank(key: str) -> StartupError:
        source: object = variable_name(key) if key in variables else file
        if key in flags:
            source = flag_name(key)
        advice = "which would switch it off; give it a value, or remove it"
        return SettingError(f"{key} is blank in {source}, {advice}", key)

    for key, value in values.items():
        if key in _GUARDS and is_blank(value):
            raise blank(key)
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        raise _first_mistake(error) from None
    if "tenants" in values and not config.tenants:
        raise blank("tenants")
    return config


def _first_mistake(error: ValidationError) -> SettingError:
    first = error.errors()[0]
    message = first["msg"].removeprefix("Value error, ")
    if not first["loc"]:
        return SettingError(message)
    message = f"{'.'.join(map(str, first['loc']))}: {message}"
    if first["loc"][0] not in _SECRETS:
        message += f" (got {first['input']!r})"
    return SettingError(message, str(first["loc"][0]))
