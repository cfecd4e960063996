"""Reads settings as they are written, in YAML or in variables, and refuses unknown names."""

import difflib
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from splitserve.config.checks import PLACEHOLDER_ADVICE, has_placeholder
from splitserve.core.errors import StartupError

FILE_VERSION = 1
ENV_PREFIX = "SPLITSERVE_"
# What Kubernetes puts in every pod's environment for a Service named splitserve or splitserve-*.
_SERVICE_LINK = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d+_(TCP|UDP)|_PORT=(tcp|udp)://")


class _Loader(yaml.SafeLoader):
    """Leaves every scalar but null as text, for the type of its setting to read.

    YAML 1.1 would make 0512 octal, 3.10 a float, 1:30 ninety and `no` false.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, form) for tag, form in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        written = [str(key.value).replace("-", "_") for key, _ in pairs]
        if twice := next((key for key in written if written.count(key) > 1), None):
            raise yaml.YAMLError(f"it sets {twice} twice")
        for key, _ in pairs:
            if key.tag.endswith(":null"):  # a name is never missing
                key.tag = self.DEFAULT_SCALAR_TAG
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes) -> object:
    return yaml.load(text, _Loader)


def from_variables(environ: Mapping[str, str], known: Collection[str]) -> dict[str, str]:
    values, names = {}, {ENV_PREFIX + key.upper() for key in known}
    for name, value in environ.items():
        if name.startswith(ENV_PREFIX) and not _SERVICE_LINK.search(f"{name}={value}"):
            check_known(name, names, "variable")
            values[name.removeprefix(ENV_PREFIX).lower()] = value
    return values


def from_file(file: Path, known: Collection[str]) -> dict[str, object]:
    """A blank is None."""
    try:
        content = parse_yaml(data := file.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {file}: {describe_error(error)}") from None
    except yaml.YAMLError as error:
        cause = describe_error(error) + _setting_at(error, data, known)
        raise StartupError(f"cannot read {file}: {cause}") from None
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise StartupError(f"{file} must hold lines of the form `key: value`")
    values = {str(key).replace("-", "_"): value for key, value in content.items()}
    version = values.pop("version", FILE_VERSION)
    if str(version).removesuffix(".0") != str(FILE_VERSION):
        raise StartupError(f"{file} has version {version}; this release reads {FILE_VERSION}")
    for key in values:
        check_known(key, known, f"key in {file}")
    return values


def _setting_at(error: yaml.YAMLError, data: bytes, known: Collection[str]) -> str:
    """`api_key: {{ key }}` and `api_keys: [${KEY}]` are not even YAML."""
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return ""
    lines = data.decode("utf-8-sig", errors="replace").splitlines()[: error.problem_mark.line + 1]
    keys = [line.partition(":")[0].replace("-", "_") for line in lines if line[:1].isalpha()]
    setting = f", in {keys[-1]}" if keys and keys[-1] in known else ""
    return setting + f"; {PLACEHOLDER_ADVICE}" * any(map(has_placeholder, lines[-1:]))


def describe_error(error: Exception) -> str:
    """YAML's own message quotes the line, which may hold a secret."""
    if isinstance(error, yaml.MarkedYAMLError) and (mark := error.problem_mark):
        problem = re.sub(r"'[^']{4,}'(?<!>')", "here", error.problem or "")
        place = f"line {mark.line + 1}, column {mark.column + 1}"
        return f"{error.context or 'in YAML'}: {problem}, at {place}"
    return " ".join(str(error).split())


def check_known(name: str, known: Collection[str], kind: str) -> None:
    if name not in known:
        by_case = {candidate.lower(): candidate for candidate in known}
        (nearest,) = difflib.get_close_matches(name.lower(), by_case, n=1, cutoff=0)
        raise StartupError(f"unknown {kind}: {name}; did you mean {by_case[nearest]}?")
