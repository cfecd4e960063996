"""The routers that a client may call, and its channel to the one in use."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from splitserve.client.resume import Failure, Resumption
from splitserve.core.errors import (
    AuthenticationError,
    InvalidRequestError,
    OverloadedError,
    SplitserveError,
    UnavailableError,
)
from splitserve.rpc.network import keepalive
from splitserve.rpc.tls import open_channel
from splitserve.v1.inference_pb2_grpc import InferenceStub

logger = logging.getLogger("splitserve.client")


@dataclass(eq=False)
class Connection:
    address: str
    channel: Any
    stub: InferenceStub
    calls: int = 0


class Routers:
    """Stays with one router until it fails, and then takes the next, on a new connection.

    A channel that was left may still carry other calls, as when its router drains. So it is
    closed by the last of them.
    """

    def __init__(
        self,
        api: Any,
        address: str | Sequence[str],
        tls: bool | str | Path,
        resume_timeout_s: float,
        keepalive_s: float,
    ) -> None:
        if not resume_timeout_s >= 0:
            raise InvalidRequestError(
                f"resume_timeout_s is {resume_timeout_s}; it must be 0 or more"
            )
        if not 0.1 <= keepalive_s <= 86_400:
            raise InvalidRequestError(
                f"keepalive_s is {keepalive_s}; it must be from 0.1 to 86,400"
            )
        self._api, self._tls, self._patience_s = api, tls, resume_timeout_s
        self._addresses, self._turn = _split(address), 0
        self._options = [
            *keepalive(keepalive_s),
            # This limits a handshake, which a frozen router never ends.
            ("grpc.min_reconnect_backoff_ms", round(2e3 * keepalive_s)),
            # Or a new channel would share the old one's connection, and its back-off.
            ("grpc.use_local_subchannel_pool", 1),
        ]
        self._lock = threading.RLock()  # a collection may close a generator while it is held
        self._open: set[Connection] = set()
        self._is_closed = False
        self.current = self._connect()

    def begin(self, timeout_s: float | None = None, token: str | None = None) -> Resumption:
        deadline_s = None if timeout_s is None else time.monotonic() + timeout_s
        return Resumption(len(self._addresses), self._patience_s, deadline_s, token)

    def acquire(self) -> Connection:
        with self._lock:
            if self._is_closed:
                raise SplitserveError("the client is closed")
            self.current.calls += 1
            return self.current

    def release(self, connection: Connection) -> bool:
        """Whether the caller is to close its channel."""
        with self._lock:
            connection.calls -= 1
            if connection.calls or connection is self.current or self._is_closed:
                return False
            self._open.remove(connection)
            return True

    def recover(self, connection: Connection, error: Any, resumption: Resumption) -> float:
        """Gives the pause before the next call, or raises what the program is to see."""
        trailers = dict(list(error.trailing_metadata() or ()))
        failure = Failure(error.code().name, error.details() or "", trailers)
        with self._lock:
            if failure.wants_another_router and connection is self.current and not self._is_closed:
                self._turn += 1
                self.current = self._connect()
        if resumption.is_complete:
            return 0
        if (pause_s := resumption.pause_s(failure, time.monotonic())) is None:
            raise _error(failure, ",".join(self._addresses)) from None
        logger.debug("sending again after %s failed: %s", connection.address, failure.details)
        return pause_s

    def close(self) -> list[Any]:
        """Gives the channels that the caller is to close."""
        with self._lock:
            self._is_closed = True
            return [connection.channel for connection in self._open]

    def _connect(self) -> Connection:
        """gRPC connects at the first call."""
        address = self._addresses[self._turn % len(self._addresses)]
        channel = open_channel(self._api, address, self._tls, self._options)
        self._open.add(connection := Connection(address, channel, InferenceStub(channel)))
        return connection


def _split(address: str | Sequence[str]) -> list[str]:
    if isinstance(address, str):  # these two schemes of gRPC's have commas of their own
        address = [address] if address.startswith(("ipv4:", "ipv6:")) else address.split(",")
    addresses = [each.strip() for each in address]
    if not (addresses and all(addresses)):
        raise InvalidRequestError("an address is empty; give host:port, or several", "address")
    return addresses


def _error(failure: Failure, address: str) -> Exception:
    code, details, _ = failure
    if failure.retry_after_s is not None:
        return OverloadedError(details, failure.retry_after_s)
    if code == "UNAUTHENTICATED":
        return AuthenticationError(details)
    if code == "INVALID_ARGUMENT":
        return InvalidRequestError(details or code)
    if code == "UNAVAILABLE":
        return UnavailableError(f"the cluster at {address} is unavailable: {details}")
    if code == "DEADLINE_EXCEEDED":
        return TimeoutError("the request outlasted timeout_s")
    return SplitserveError(f"{code}: {details}")
