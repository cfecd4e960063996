"""The pod templates in what the chart renders, and what their containers would see."""

import re

from splitserve.config import load_config
from support.kube_server import CHART, helm, rendered


def pods(values=None, *arguments):
    """The templates, by worker group or by part."""
    found = {}
    for (kind, _), content in rendered(values, *arguments).items():
        if kind in ("Deployment", "StatefulSet", "Job", "Pod"):
            labels = content["metadata"]["labels"]
            name = labels.get("splitserve/group", labels["splitserve/part"])
            found[name] = content["spec"].get("template", content)
    return found


def example(name):
    return "--values", CHART / "examples" / f"{name}.yaml"


def container(pod):
    return pod["spec"]["containers"][0]


def by_name(items):
    assert len({item["name"] for item in items}) == len(items)
    return {item["name"]: {k: v for k, v in item.items() if k != "name"} for item in items}


def expand(text, variables):
    """As Kubernetes does: $(NAME) if it is known, and $$ for $."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


def environment(pod, address="10.0.0.1"):
    """Of its first container. A Secret's value is its key."""
    known = {"url": "redis://directory", "status.podIP": address}
    variables = {}
    for name, entry in by_name(container(pod)["env"]).items():
        (source,) = entry.get("valueFrom", {"": {}}).values()
        key = source.get("key") or source.get("fieldPath")
        if key != "tenants":  # optional, and not in a generated Secret
            variables[name] = known.get(key, key) if key else expand(entry["value"], variables)
    return variables


def config_of(pod, address="10.0.0.1"):
    return load_config({}, environ=environment(pod, address))


def refusal(values):
    done = helm("template", CHART, values=values, check=False)
    assert done.returncode, "it rendered"
    return done.stderr
