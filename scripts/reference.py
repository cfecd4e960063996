"""Writes the files that follow from the code: docs/reference and the chart's schema.

With --check it writes nothing, and fails if any of them is stale.
"""

import inspect
import re
import runpy
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from prometheus_client import Counter, Info

from splitserve.config import WORKER_SETTINGS, Config, Pool, Tenant
from splitserve.config.fields import Entry, Settings, Trait
from splitserve.router.telemetry.catalog import METRIC_GROUPS

ROOT = Path(__file__).parents[1]
CHART = ROOT / "deploy/helm"

SETTINGS_INTRO = """\
Each setting is a YAML key (`kv_blocks`), a flag (`--kv-blocks`) and a variable
(`SPLITSERVE_KV_BLOCKS`). [Configuration](../configuration.md) says how they are read.

Workers read the settings marked W, so a change to one replaces them. A blank value is an error in
those marked B, because it would switch a protection off."""
METRICS_INTRO = """\
Routers serve these at `/metrics`, with the usual `process_*` metrics. An info metric is always 1,
and holds its facts in labels."""
VALUES_INTRO = """\
These are the values of the Helm chart in `deploy/helm`. Any other key is an error.
[Kubernetes](../kubernetes.md) shows how to install it."""


def page(title: str, source: str, blocks: Iterable[str]) -> str:
    note = f"<!-- `make reference` writes this page. To change it, edit {source}. -->"
    return "\n\n".join([f"# {title}", note, *filter(None, blocks)]) + "\n"


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def listed(words: Iterable[object]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def settings_blocks() -> Iterator[str]:
    yield SETTINGS_INTRO
    subjects: list[type[Settings]] = [*reversed(Config.__bases__), Pool, Tenant]
    for subject in subjects:
        title, _, about = inspect.cleandoc(subject.__doc__ or "").partition("\n\n")
        yield f"## {title}"
        yield about
        schemas = subject.model_json_schema()["properties"]
        rows = [setting_row(subject, name, schemas[name]) for name in subject.model_fields]
        yield table(("setting", "default", "meaning"), rows)


def setting_row(subject: type[Settings], name: str, schema: dict[str, Any]) -> list[str]:
    field = subject.model_fields[name]
    meaning, _, default = " ".join((field.description or "").split()).partition(" Default: ")
    marks = []
    if not issubclass(subject, Entry):
        marks += ["W"] if name in WORKER_SETTINGS else []
        marks += ["B"] if name in subject.names_with(Trait.GUARD) else []
    elif not meaning:
        meaning, default = f"Replaces `{name}` for these workers.", "the cluster's"
    return [
        f"`{name}` ({', '.join(marks)})" if marks else f"`{name}`",
        "required" if field.is_required() else default.removesuffix(".") or shown(field.default),
        f"{meaning} {allowed(schema)}".strip(),
    ]


def shown(default: object) -> str:
    if isinstance(default, bool):
        return "on" if default else "off"
    if isinstance(default, int | float):
        return f"`{default}`".replace(".0`", "`")
    return f"`{default}`" if default else "unset"


def allowed(schema: dict[str, Any]) -> str:
    """The choices, or the range of a number that has an upper bound."""
    schema = schema.get("anyOf", [schema])[0]
    if choices := schema.get("enum"):
        return f"One of {listed(choices)}."
    if choices := schema.get("items", {}).get("enum"):
        return f"Any of {listed(choices)}."
    if "maximum" not in schema:
        return ""
    if "minimum" in schema:
        return f"From {shown(schema['minimum'])} to {shown(schema['maximum'])}."
    return f"Above {shown(schema['exclusiveMinimum'])}, and at most {shown(schema['maximum'])}."


def metrics_blocks() -> Iterator[str]:
    yield METRICS_INTRO
    suffixes: dict[type, str] = {Counter: "_total", Info: "_info"}
    for group in METRIC_GROUPS:
        yield f"## {group.title}"
        yield group.about
        if group.labels:
            yield f"Labels on all of them: {listed(group.labels)}."
        rows = []
        for name, (kind, text, labels) in group.metrics.items():
            exported = group.prefix + name + suffixes.get(kind, "")
            rows.append([f"`{exported}`", kind.__name__.lower(), listed(labels), text])
        yield table(("metric", "type", "labels", "meaning"), rows)


def values_blocks() -> Iterator[str]:
    yield VALUES_INTRO
    text = (CHART / "values.yaml").read_text()
    values = yaml.safe_load(text)
    for section in re.split(r"^## ", text, flags=re.MULTILINE)[1:]:
        title, _, body = section.partition("\n")
        yield f"## {title}"
        yield table(("value", "default", "meaning"), value_rows(body, values))


def value_rows(text: str, values: dict[str, Any]) -> Iterator[list[str]]:
    """A row for each key with a comment. A map shows its default unless its keys have rows."""
    comments: dict[tuple[str, ...], str] = {}
    path: tuple[str, ...] = ()
    for above, indent, key in re.findall(r"^((?: *#.*\n)*)( *)(\w+):", text, re.MULTILINE):
        path = (*path[: len(indent) // 2], key)
        comments[path] = " ".join(line.strip(" #") for line in above.splitlines())
    described = [path for path in comments if comments[path]]
    parents = {path[:depth] for path in described for depth in range(1, len(path))}
    for path, comment in comments.items():
        if comment:
            default = "" if path in parents else f"`{inline_yaml(values, path)}`"
            yield [f"`{'.'.join(path)}`", default, with_links(comment)]
        elif path not in parents and (len(path) == 1 or path[:-1] in parents):
            raise SystemExit(f"values.yaml: {'.'.join(path)} needs a comment above it")


def inline_yaml(value: Any, path: Sequence[str]) -> str:
    for key in path:
        value = value[key]
    as_list = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=1000)
    return as_list.strip()[1:-1].replace("'", '"')


def with_links(comment: str) -> str:
    return re.sub(r"docs/((?:\w+/)?(\w+)\.md)", r"[\2](../\1)", comment)


def generated_files() -> dict[Path, str]:
    chart_files = runpy.run_path(str(ROOT / "deploy/values_schema.py"))["generated_files"]()
    pages = {
        "settings.md": page("Settings", "src/splitserve/config", settings_blocks()),
        "metrics.md": page("Metrics", "router/telemetry/catalog.py", metrics_blocks()),
        "chart-values.md": page("Chart values", "deploy/helm/values.yaml", values_blocks()),
    }
    files = {CHART / name: text for name, text in chart_files.items()}
    return files | {ROOT / "docs/reference" / name: text for name, text in pages.items()}


if __name__ == "__main__":
    for file, content in generated_files().items():
        if "--check" not in sys.argv:
            file.write_text(content)
        elif not file.exists() or file.read_text() != content:
            sys.exit(f"{file.relative_to(ROOT)} is stale: run `make reference`")
