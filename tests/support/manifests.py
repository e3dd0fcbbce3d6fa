"""Reads Kubernetes objects as a cluster would."""

import re

COMPONENT = "app.kubernetes.io/component"
INSTANCE = "app.kubernetes.io/instance"


def of_kind(objects, *kinds):
    return [item for item in objects if item["kind"] in kinds]


def pods(objects):
    """The pod templates, by component."""
    templates = (item["spec"]["template"] for item in of_kind(objects, "Deployment", "Job"))
    return {template["metadata"]["labels"][COMPONENT]: template for template in templates}


def container(objects, component):
    (only,) = pods(objects)[component]["spec"]["containers"]
    return only


def expand(text, variables):
    """The kubelet's rule for arguments and variables: $$ is $, and $(NAME) a known variable."""

    def replacement(match):
        return "$" if match[0] == "$$" else variables.get(match[1], match[0])

    return re.sub(r"\$\$|\$\(([^)]*)\)", replacement, text)


def variables(container, objects=()):
    """A container's variables: each one's text, or else its `valueFrom`."""
    maps = {item["metadata"]["name"]: item["data"] for item in of_kind(objects, "ConfigMap")}
    found = {}
    for source in container.get("envFrom", ()):
        if "configMapRef" in source:
            found |= maps[source["configMapRef"]["name"]]
    for item in container.get("env", ()):
        found[item["name"]] = item.get("valueFrom") or expand(item["value"], _texts(found))
    return found


def arguments(container, objects=()):
    known = _texts(variables(container, objects))
    return [expand(word, known) for word in container["args"]]


def _texts(found):
    return {name: value for name, value in found.items() if isinstance(value, str)}


def selects(selector, labels):
    listed = (labels.get(e["key"]) in e["values"] for e in selector.get("matchExpressions", ()))
    return selector.get("matchLabels", {}).items() <= labels.items() and all(listed)


def callers(objects, strangers=()):
    """For each (component, port name) that a pod of the namespace may reach: whose pods may.

    Beside the objects' own pods, the namespace has one with no labels, and `strangers`.
    """
    policies = [item["spec"] for item in of_kind(objects, "NetworkPolicy")]

    def reaches(source, target, port):
        own = [policy for policy in policies if selects(policy["podSelector"], target)]
        rules = [rule for policy in own for rule in policy.get("ingress", ())]
        return not own or any(
            {"port": port} in rule["ports"]
            and any(
                "podSelector" in peer and selects(peer["podSelector"], source)
                for peer in rule.get("from") or [{"podSelector": {}}]
            )
            for rule in rules
        )

    sources = {name: pod["metadata"]["labels"] for name, pod in pods(objects).items()}
    sources |= {"stranger": {}, **dict(strangers)}
    found = {
        (target, port["name"]): {
            name
            for name, labels in sources.items()
            if reaches(labels, sources[target], port["containerPort"])
        }
        for target in pods(objects)
        for port in container(objects, target).get("ports", ())
    }
    return {place: names for place, names in found.items() if names}
