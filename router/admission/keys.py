"""Who may call: API keys, each of one tenant, and the admin token."""

import hashlib
from typing import NamedTuple

from splitserve.config import Config, Tenant
from splitserve.core.errors import AuthenticationError
from splitserve.core.tenancy import DEFAULT_TENANT, Tenancy
from splitserve.router.admission.quotas import Quota
from splitserve.rpc.network import check_guarded, is_loopback

_PROCESS_REQUESTS = 4096  # that a tenant with no `max_requests` may have open in each process


class ForbiddenError(AuthenticationError):
    """No token would open it."""


class AdmittedTenant(NamedTuple):
    """It stands for a key that another router has checked. No client can send one."""

    name: str


class Keys:
    """Secrets are compared by their digests, so the time that it takes tells nothing of them."""

    def __init__(self, config: Config) -> None:
        tenants = config.keyed_tenants
        check_guarded(config.host, bool(tenants) or config.allow_unauthenticated, "--api-key")
        self._quotas: dict[bytes, Quota] = {}
        for name, tenant in tenants.items():
            self._quotas |= dict.fromkeys(map(_digest, tenant.api_keys), _quota(name, tenant))
        self._anyone = None if tenants else Quota(Tenancy(), _PROCESS_REQUESTS)
        self._admin = _digest(config.admin_token) if config.admin_token else None
        self._is_local = is_loopback(config.host)

    @property
    def quotas(self) -> set[Quota]:
        return {self._anyone} if self._anyone else set(self._quotas.values())

    def quota(self, authorization: str | AdmittedTenant) -> Quota:
        if isinstance(authorization, AdmittedTenant):
            return self._quota_of(authorization.name)
        if quota := self._anyone or self._quotas.get(_bearer(authorization)):
            return quota
        problem = "the API key is not valid" if authorization else "an API key is needed"
        raise AuthenticationError(
            f"{problem}; send one as `Authorization: Bearer KEY`, or over HTTP as `x-api-key: KEY`"
        )

    def tenant(self, authorization: str) -> str:
        """Empty without a valid key."""
        quota = self._anyone or self._quotas.get(_bearer(authorization))
        return quota.tenancy.name if quota else ""

    def check_admin(self, authorization: str, *, only_reads: bool) -> None:
        """On loopback anyone may look, and may act if the router has no secrets at all."""
        if self._is_local and (only_reads or (self._anyone and not self._admin)):
            return
        if not self._admin:
            raise ForbiddenError("this needs an admin_token, and the router has none")
        if _bearer(authorization) != self._admin:
            raise AuthenticationError("send the admin token as `Authorization: Bearer TOKEN`")

    def _quota_of(self, tenant: str) -> Quota:
        for quota in self.quotas:
            if quota.tenancy.name == tenant:
                return quota
        raise AuthenticationError(f"tenant {tenant} has no API key any more")


def _quota(name: str, tenant: Tenant) -> Quota:
    salt = "" if name == DEFAULT_TENANT else f"tenant {name}"
    if tenant.cache_group:
        salt = f"group {tenant.cache_group}"
    most, is_shared = tenant.max_requests or _PROCESS_REQUESTS, tenant.max_requests is not None
    return Quota(Tenancy(name, tenant.priority), most, tenant.tokens_per_s, salt, is_shared)


def _bearer(authorization: str) -> bytes:
    scheme, _, secret = authorization.partition(" ")
    return _digest(secret.strip()) if scheme.lower() == "bearer" else b""


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
