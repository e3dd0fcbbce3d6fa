"""Prints the Helm chart's values.schema.json. `settings` comes from the settings classes."""

import json
from typing import Annotated, Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from mmstitch import settings

Schema = dict[str, Any]

# Helm reads every number as a float, which holds integers exactly up to here.
LARGEST_INTEGER = 2**53


def closed(**properties: Schema) -> Schema:
    """An object with no keys but these, so that a typo is an error."""
    return {"type": "object", "additionalProperties": False, "properties": properties}


def section(optional: Schema | None = None, /, **required: Schema) -> Schema:
    """A closed object whose `required` keys have defaults. A null would remove such a key."""
    return closed(**required, **optional or {}) | {"required": list(required)}


def text(pattern: str) -> Schema:
    """A string of that form, or an empty one."""
    return {"type": "string", "pattern": f"^({pattern})?$"}


def integer(minimum: int, maximum: int = 2**31 - 1) -> Schema:
    return {"type": "integer", "minimum": minimum, "maximum": maximum}


def one_of(*choices: str) -> Schema:
    return {"enum": list(choices)}


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def map_of(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": value}


def ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


BOOLEAN = {"type": "boolean"}
STRING = {"type": "string"}
OBJECT = {"type": "object"}
NOT_EMPTY = {"minLength": 1}
TRIMMED = text(r"\S(.*\S)?")
NAME = text("[a-z0-9]([-.a-z0-9]*[a-z0-9])?")
LABELS = map_of(STRING)
ARGUMENTS = list_of({"type": ["string", "number"]})
QUANTITY = {"type": ["string", "number"], "pattern": r"^[0-9]*\.?[0-9]+(m|[kMGT]|[KMGT]i)?$"}
RESOURCE_LIST = map_of(QUANTITY) | {
    "propertyNames": {"pattern": "^(cpu|memory|ephemeral-storage|hugepages-.+|.+/.+)$"}
}

# The API server checks the rest of Kubernetes' own types.
DEFINITIONS = {
    "env": list_of(section({"value": STRING, "valueFrom": OBJECT}, name=STRING)),
    "envFrom": list_of(closed(prefix=STRING, configMapRef=OBJECT, secretRef=OBJECT)),
    "volumes": list_of(OBJECT | {"required": ["name"]}),
    "volumeMounts": list_of(OBJECT | {"required": ["name", "mountPath"]}),
    "resources": closed(requests=RESOURCE_LIST, limits=RESOURCE_LIST),
    "peers": list_of(
        closed(podSelector=ref("selector"), namespaceSelector=ref("selector"), ipBlock=OBJECT)
        | {"minProperties": 1}
    ),
    "selector": closed(matchLabels=LABELS, matchExpressions=list_of(OBJECT)),
    "secret": section(name=NAME, key=text("[-._a-zA-Z0-9]+") | NOT_EMPTY),
    "volume": section(enabled=BOOLEAN, existingClaim=NAME, storageClass=NAME, size=QUANTITY),
}
EVERY_POD = {
    "image": text(r"\S+") | NOT_EMPTY,
    **{name: ref(name) for name in ("resources", "env", "envFrom", "volumes", "volumeMounts")},
    "nodeSelector": LABELS,
    "tolerations": list_of(OBJECT),
    "affinity": closed(nodeAffinity=OBJECT, podAffinity=OBJECT, podAntiAffinity=OBJECT),
    "priorityClassName": NAME,
    "runtimeClassName": NAME,
    "serviceAccountName": NAME,
    "podLabels": LABELS,
    "podAnnotations": LABELS,
}


def autoscaling(**target: Schema) -> Schema:
    return section(enabled=BOOLEAN, minReplicas=integer(1), maxReplicas=integer(1), **target)


def setting(field: FieldInfo) -> Schema:
    """A setting's own type and bounds, or null for the service's default."""
    own = TypeAdapter(Annotated[field.annotation, None, *field.metadata]).json_schema()
    own = own.get("anyOf", [own])[0]  # the second choice is None
    # The chart joins lists and maps with commas, into the text that the flag takes.
    no_comma = {"pattern": "^[^,]*$"}
    match own["type"]:
        case "string" if "enum" in own:
            schema = {"enum": [*own["enum"], None]}
        case "array":
            schema = {"type": ["array", "string", "null"], "items": STRING | no_comma}
        case "object":
            option = {"type": ["string", "number", "boolean"]} | no_comma
            schema = map_of(option) | {"type": ["object", "string", "null"]}
        # Helm's users quote large numbers by habit, and --set gives a fraction as a string.
        case "integer":
            schema = {"maximum": LARGEST_INTEGER} | own
            schema |= {"type": ["integer", "string", "null"], "pattern": "^(0|[1-9][0-9]*)$"}
        case "number":
            schema = own | {"type": ["number", "string", "null"], "pattern": r"^[0-9]*\.?[0-9]+$"}
        case kind:
            schema = {"type": [kind, "null"]}
    return {"description": field.description} | schema


READERS = (
    settings.GatewaySettings,
    settings.TokenizerSettings,
    settings.EncoderSettings,
    settings.ConnectorSettings,
)
FIELDS = {name: field for reader in READERS for name, field in reader.flat_fields().items()}
SETTINGS = {name.replace("_", "-"): setting(FIELDS[name]) for name in sorted(FIELDS)}
SECRETS = "apiKeys adminKeys warmKey redisPassword redisUrl vllmApiKey hfToken"

VALUES = section(
    # A parent chart passes the last two.
    {"revision": TRIMMED, "global": OBJECT, "enabled": BOOLEAN},
    model=TRIMMED,
    backend=one_of("auto", "vllm", "local", "none"),
    settings=closed(**SETTINGS),
    image=section(
        registry=text(r"[-.a-zA-Z0-9]+(:[0-9]+)?(/[-._a-z0-9]+)*/?"),
        tag=text(r"\w[-.\w]*"),
        pullPolicy=one_of("Always", "IfNotPresent", "Never"),
        pullSecrets=list_of(NAME | NOT_EMPTY),
    ),
    secrets=section(**dict.fromkeys(SECRETS.split(), ref("secret"))),
    tls=section(gatewaySecret=NAME, internalSecret=NAME),
    env=ref("env"),
    volumes=ref("volumes"),
    volumeMounts=ref("volumeMounts"),
    gateway=section(
        EVERY_POD,
        replicas=integer(0),
        service=section(type=one_of("ClusterIP", "NodePort", "LoadBalancer"), annotations=LABELS),
        autoscaling=autoscaling(cpuPercent=integer(1)),
    ),
    tokenizer=section(
        EVERY_POD, replicas=integer(0), autoscaling=autoscaling(cpuPercent=integer(1))
    ),
    encoder=section(
        EVERY_POD,
        replicas=integer(0),
        gpus=integer(0, 1),
        autoscaling=autoscaling(
            prometheusUrl=text(r"https?://\S+") | NOT_EMPTY, queueTokens=integer(1)
        ),
    ),
    vllm=section(
        EVERY_POD,
        enabled=BOOLEAN,
        url=text(r"https?://[^@\s,]+(, *https?://[^@\s,]+)*"),
        replicas=integer(0),
        gpus=integer(0),
        toolCallParser=TRIMMED,
        reasoningParser=TRIMMED,
        args=ARGUMENTS,
    ),
    redis=section(
        EVERY_POD,
        enabled=BOOLEAN,
        url=text(r"rediss?(\+cluster|\+sentinel)?://\S+"),
        memoryGiB=integer(1),
    ),
    store=section(url=text(r"s3://\S(.*\S)?"), volume=ref("volume")),
    modelCache=section(volume=ref("volume")),
    networkPolicy=section(
        enabled=BOOLEAN, clients=ref("peers"), vllm=ref("peers"), monitoring=ref("peers")
    ),
    monitoring=section(
        podMonitor=section(
            enabled=BOOLEAN, interval=text("([0-9]+(ms|[smh]))+") | NOT_EMPTY, labels=LABELS
        ),
        alerts=section(enabled=BOOLEAN, labels=LABELS),
        dashboard=section(enabled=BOOLEAN, labels=LABELS),
    ),
    warm=section(
        EVERY_POD,
        enabled=BOOLEAN,
        sources=list_of(STRING | NOT_EMPTY),
        shards=integer(1, 9999),
        namespace=STRING,
        args=ARGUMENTS,
    ),
)

header = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "$comment": "Written by `make docs`, from scripts/values_schema.py.",
}
print(json.dumps(header | VALUES | {"definitions": DEFINITIONS}, indent=2))
