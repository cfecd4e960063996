"""The settings of who may call the cluster, and of how its parts trust each other."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from splitserve.config.fields import (
    Amount,
    Entry,
    Name,
    Positive,
    Settings,
    Trait,
    from_list_or_commas,
    from_yaml,
    is_blank,
    is_boolean,
    setting,
)
from splitserve.config.sources import QUOTES, check_expanded
from splitserve.core.tenancy import DEFAULT_TENANT

Priority = Literal["high", "normal", "low"]
_PRINTED_FOR_NOTHING = ("", "null", "none", "nil", "undefined", "~")
_SET_TOGETHER = (
    ("ssl_certfile", "ssl_keyfile"),
    ("cluster_certfile", "cluster_keyfile", "cluster_ca_certs"),
)


def _check_secret(text: str) -> str:
    check_expanded(text)
    if not re.fullmatch(r"(?! )[ -~]{1,512}(?<! )", text):  # it travels in a header
        raise ValueError("must be 1 to 512 printable ASCII characters, with no space at an end")
    if text.strip(QUOTES).lower() in _PRINTED_FOR_NOTHING:
        raise ValueError("it stands for a missing value, which anyone could guess")
    if is_boolean(text.strip(QUOTES)):
        raise ValueError("it does not take a boolean")
    return text


def _as_browsers_send(origin: str) -> str:
    """An origin is compared as text, so any other spelling would match no request."""
    if origin == "*":
        return origin
    origin = origin.lower().removesuffix("/")
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?", origin):
        raise ValueError("must be * or scheme://host[:port], with no path")
    default_port = {"http": ":80", "https": ":443"}.get(origin.partition(":")[0], "")
    return origin.removesuffix(default_port)


Secret = Annotated[str, AfterValidator(_check_secret)]
Origin = Annotated[str, AfterValidator(_as_browsers_send)]


class Tenant(Entry):
    """A tenant

    Each entry of `tenants` describes the callers who hold some API keys. Its quotas hold across
    all routers that share a Redis.
    """

    api_keys: tuple[Secret, ...] = Field(min_length=1, repr=False)
    """Its API keys."""
    priority: Priority = "normal"
    """The priority of its requests."""
    tokens_per_s: Amount | None = None
    """Its quota of prompt, output, tokenised and detokenised tokens. Default: no limit."""
    max_requests: Positive | None = None
    """The most requests that it may have open. Each answer counts. Default: 4,096 in each router
    process."""
    cache_group: Name | None = setting(None, Trait.NAME)
    """Tenants in the same group share their cached prefixes. Default: its own."""

    @field_validator("api_keys", "tokens_per_s", "max_requests", mode="before")
    @classmethod
    def _not_blank(cls, value: object) -> object:
        if is_blank(value):
            raise ValueError("it is blank; give it a value")
        return value


class SecuritySettings(Settings):
    """Security"""

    api_key: Secret | None = setting(None, Trait.SECRET, Trait.GUARD)
    """The key of the tenant named `default`."""
    tenants: dict[Name, Tenant] = setting({}, Trait.SECRET, Trait.GUARD)
    """The keys, quotas and priority of each tenant. A flag or variable holds YAML or JSON."""
    admin_token: Secret | None = setting(None, Trait.SECRET, Trait.GUARD)
    """The token that opens the `/admin` routes."""
    allow_unauthenticated: bool = setting(False, Trait.WORKER)
    """Listens beyond loopback with no API key, or with no cluster secret."""
    allowed_origins: tuple[Origin, ...] = ()
    """The web origins whose pages may call the HTTP API, such as `https://app.example.com`, or `*`
    for any. A flag or variable holds a JSON list, or origins with commas between them."""
    ssl_certfile: str | None = setting(None, Trait.GUARD)
    """A PEM certificate chain, for TLS on a router's HTTP and gRPC ports."""
    ssl_keyfile: str | None = setting(None, Trait.GUARD)
    """The key of `ssl_certfile`."""
    cluster_secret: Secret | None = setting(None, Trait.WORKER, Trait.SECRET, Trait.GUARD)
    """What workers and the controller ask of their callers. Without it, `up` makes one."""
    cluster_certfile: str | None = setting(None, Trait.WORKER, Trait.GUARD)
    """A PEM certificate for the name `splitserve`, for mutual TLS between parts."""
    cluster_keyfile: str | None = setting(None, Trait.WORKER, Trait.GUARD)
    """The key of `cluster_certfile`."""
    cluster_ca_certs: str | None = setting(None, Trait.WORKER, Trait.GUARD)
    """The authority that signed the parts' certificates."""

    _read_tenants = field_validator("tenants", mode="before")(from_yaml)
    _read_origins = field_validator("allowed_origins", mode="before")(from_list_or_commas)

    @property
    def keyed_tenants(self) -> dict[str, Tenant]:
        """Every tenant that has a key. If there is none, anyone may call as the default tenant."""
        default = {DEFAULT_TENANT: Tenant(api_keys=(self.api_key,))} if self.api_key else {}
        return default | self.tenants

    @model_validator(mode="after")
    def _secrets_agree(self) -> Self:
        if self.api_key and DEFAULT_TENANT in self.tenants:
            raise ValueError(f"api_key and tenants.{DEFAULT_TENANT} name one tenant; keep one")
        owners: dict[str, str] = {}  # by secret

        def claim(owner: str, secret: str | None) -> None:
            if secret and owners.setdefault(secret, owner) != owner:
                raise ValueError(f"{owners[secret]} and {owner} share a secret")

        for name, tenant in self.keyed_tenants.items():
            for key in tenant.api_keys:
                claim(f"tenant {name}", key)
        claim("admin_token", self.admin_token)
        claim("cluster_secret", self.cluster_secret)
        for names in _SET_TOGETHER:
            if len({bool(getattr(self, name)) for name in names}) > 1:
                raise ValueError(f"set all of {', '.join(names)}, or none")
        return self
