"""Errors whose message is meant for a person: callers print it without a traceback."""


class SplitserveError(Exception):
    """The base of every error that splitserve raises on purpose."""


class StartupError(SplitserveError):
    """A part of the cluster cannot start as configured."""


class WorkerError(SplitserveError):
    """A worker cannot go on, at all or with one request."""


class AuthenticationError(SplitserveError):
    """The call has no API key, or one that the cluster does not know."""


class InvalidRequestError(SplitserveError):
    """The request is wrong, and sending it again will not help."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(InvalidRequestError):
    """The prompt and its answer do not fit. Agent frameworks match the first sentence."""

    def __init__(self, max_model_len: int, detail: str, field: str) -> None:
        lead = f"This model's maximum context length is {max_model_len} tokens"
        super().__init__(f"{lead}: {detail}", field)


class UnavailableError(SplitserveError):
    """The cluster cannot serve the request now; it may later."""


class RouterUnavailableError(UnavailableError):
    """This router is stopping, or reaches no worker. Another may serve the request."""


class ResumedElsewhereError(RouterUnavailableError):
    """The request was sent again with a resume token, which ends this stream.

    A client that still reads may resume in turn: the other call may be one that it had given up,
    and that a frozen or cut-off router has only now come to.
    """

    def __init__(self) -> None:
        super().__init__("this stream was resumed on another connection")


class OverloadedError(UnavailableError):
    """The request was refused before any work, for the cluster's load or its tenant's quota."""

    def __init__(self, message: str, retry_after_s: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


def unsupported(option: str, value: object, supported: str) -> StartupError:
    return StartupError(f"{option} {value!r} is not supported; supported: {supported}")
