"""Sentences that offer fewer bits, to workers that do not have them yet."""

from collections.abc import Sequence

from splitserve.tools.monitor.window import WorkerWindow

_CHECK = "`splitserve quality` measures what that loses."


def smaller_kv(workers: Sequence[WorkerWindow]) -> str:
    if not (worker := _first_with(workers, "kv_dtype", "auto")):
        return ""
    kind = "fp8" if worker.now.info("settings_info").get("device") == "cuda" else "int8"
    return f" On all workers, --kv-cache-dtype {kind} about halves the KV of a token; {_CHECK}"


def smaller_weights(workers: Sequence[WorkerWindow]) -> str:
    if not _first_with(workers, "quantization", "none"):
        return ""
    return f" On all workers, --quantization int8 about halves what a step reads; {_CHECK}"


def _first_with(workers: Sequence[WorkerWindow], name: str, value: str) -> WorkerWindow | None:
    """By the fingerprint, which also knows of a checkpoint that came quantised."""
    return next((w for w in workers if w.now.info("fingerprint_info").get(name) == value), None)
