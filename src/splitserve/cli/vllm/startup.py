"""The configuration that a `vllm serve` line asks for, or one message of all that is amiss."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from splitserve.cli.vllm.line import Flag, merged, read_config, read_line
from splitserve.cli.vllm.translation import Translation, translate
from splitserve.config import Config, SettingError, load_config
from splitserve.config.chat import is_template
from splitserve.config.sources import variable_name
from splitserve.core.errors import StartupError
from splitserve.core.tenancy import DEFAULT_TENANT
from splitserve.rpc.network import is_loopback

_LAYOUT = ("prefill", "decode", "colocated", "pools", "autoscale", "autoscale_dry_run")
_ACCESS = ("host", "api_key", "tenants", "allow_unauthenticated")
_FILES = ("chat_template", "ssl_certfile", "ssl_keyfile")


class Startup(NamedTuple):
    config: Config
    variables: dict[str, str]  # to set before the hub's client is imported
    notes: list[str]


def read_serve(words: Sequence[str], environ: Mapping[str, str]) -> Startup:
    flags, problems = _read_flags(words)
    result = translate(flags, environ)
    result.problems += problems

    def is_set(setting: str) -> bool:
        return result.settings.get(setting) is not None or bool(environ.get(variable_name(setting)))

    if not is_set("model") and not result.problems:  # a refused flag may have taken it for a value
        result.problems.append(("MODEL", "name one first: splitserve serve MODEL [FLAGS]"))
    if not is_set("api_key") and (key := environ.get("VLLM_API_KEY")):
        result.set("api_key", key, Flag("api_key", "VLLM_API_KEY", key))
    if not is_set("grpc_port") and str(result.settings.get("http_port") or 8000) != "8000":
        result.settings["grpc_port"] = 0  # so that servers on two ports do not collide
    if not is_set("host"):
        result.notes.append(
            "Only this machine can connect, unlike with vLLM. For others to, add "
            "--host 0.0.0.0 --api-key KEY"
        )
    _lay_out(flags, result, has_layout=any(map(is_set, _LAYOUT)))
    _check_access(result, environ)
    config = _load(result, environ)
    _check_files(result, environ)
    if result.problems or not config:
        raise StartupError(_message(result.problems))
    if result.idle:
        result.notes.append(f"Without effect here: {', '.join(result.idle)}")
    return Startup(config, result.variables, result.notes)


def _read_flags(words: Sequence[str]) -> tuple[dict[str, Flag], list[tuple[str, str]]]:
    flags, strays = read_line(words)
    problems = []
    if strays and not any(flag.name == "model" for flag in flags):
        flags.append(Flag("model", "MODEL", strays.pop(0)))
    if strays:  # not quoted, since one may be a part of a secret
        advice = "they belong to no flag; put quotes round a value that has spaces"
        problems.append((f"{len(strays)} of the words", advice))
    if file := merged(flags).get("config"):
        try:
            if not isinstance(file.value, str):
                raise StartupError("it needs the name of a YAML file")
            flags = [*read_config(Path(file.value)), *flags]
        except StartupError as error:
            problems.append((file.written, str(error)))
    return merged(flags), problems


def _lay_out(flags: dict[str, Flag], result: Translation, has_layout: bool) -> None:
    """Unless the line says otherwise, it takes the devices that vLLM would: a worker an engine."""
    replicas, experts = flags.get("data_parallel_size"), flags.get("enable_expert_parallel")
    if replicas and replicas.value in ("", "1"):
        replicas = None
    if replicas and replicas.value is True:
        result.problems.append((replicas.written, "it needs a value"))
    elif replicas and experts and experts.value:
        advice = "each worker holds every expert; give -tp all the GPUs, and it splits the experts"
        result.problems.append((f"{replicas.written} with {experts.written}", advice))
    elif replicas and has_layout:
        advice = "--prefill, --decode and --colocated already count the workers; remove it"
        result.problems.append((replicas.written, advice))
    elif not has_layout:
        result.settings |= {"prefill": 0, "decode": 0, "colocated": 1}
        if replicas:
            result.set("colocated", replicas.value, replicas)
        result.notes.append(
            "Each worker does both prefill and decode, as in vLLM. To split them, add "
            "--prefill 1 --decode 1"
        )


def _check_access(result: Translation, environ: Mapping[str, str]) -> None:
    """By itself, so that it is told whatever else is wrong."""
    with contextlib.suppress(StartupError):  # `_load` tells of those
        config = load_config({name: result.settings.get(name) for name in _ACCESS}, None, environ)
        if not (is_loopback(config.host) or config.keyed_tenants or config.allow_unauthenticated):
            advice = (
                "anyone who reaches it could use the model; add --api-key KEY, or "
                "--allow-unauthenticated on a network that you trust"
            )
            result.problems.append((f"--host {config.host}", advice))


def _check_files(result: Translation, environ: Mapping[str, str]) -> None:
    """Only that they are there. To try a template would import the hub's client too early."""
    for setting in _FILES:
        written = variable_name(setting)
        name = environ.get(written)
        if result.settings.get(setting) is not None:
            name, written = result.settings[setting], result.origins[setting].written
        is_told = any(written == flag for flag, _ in result.problems)
        if is_told or not name or not isinstance(name, str) or is_template(name):
            continue
        if not os.path.exists(os.path.expanduser(name)):
            result.problems.append((written, "there is no such file; check its path"))


def _load(result: Translation, environ: Mapping[str, str]) -> Config | None:
    """A bad value is noted and left out, so that the next one shows too."""
    settings = dict(result.settings)
    while True:
        try:
            return _with_keys(load_config(settings, None, environ), result.more_keys)
        except SettingError as error:
            origin = result.origins.get(error.setting)
            if not origin or error.setting not in settings:
                result.problems.append(("", str(error)))
                return None
            result.problems.append((origin.written, str(error).removeprefix(f"{error.setting}: ")))
            del settings[error.setting]
            if error.setting == "colocated":  # or the cluster would seem to have no worker
                settings["colocated"] = 1
        except StartupError as error:
            result.problems.append(("", str(error)))
            return None


def _with_keys(config: Config, more_keys: list[str]) -> Config:
    """`api_key` holds one key, so several become the default tenant's."""
    if not (more_keys and config.api_key):
        return config
    values = config.model_dump(exclude_unset=True)
    if DEFAULT_TENANT in config.tenants:
        raise StartupError(f"--api-key and tenants.{DEFAULT_TENANT} name one tenant; keep one")
    default = {DEFAULT_TENANT: {"api_keys": [values.pop("api_key"), *more_keys]}}
    return load_config(values | {"tenants": default | values.get("tenants", {})}, None, {})


def _message(problems: list[tuple[str, str]]) -> str:
    by_advice = defaultdict[str, list[str]](list)
    for written, advice in problems:
        by_advice[advice] += [written] if written else []
    lines = (
        f"  {', '.join(flags)}: {advice}" if flags else f"  {advice}"
        for advice, flags in by_advice.items()
    )
    return "\n".join(["nothing was started, because of these:", *lines])
