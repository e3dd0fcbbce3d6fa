"""The names that users' programs may rely on, one to a line. Run it to print them."""

import ast
import dataclasses
import enum
import importlib.util
import inspect
from pathlib import Path

import typer

import mmstitch
from mmstitch import errors, settings
from mmstitch.cache import references
from mmstitch_cli.main import app
from mmstitch_gateway.frontends.http.routes import create_app


def names():
    return {
        *_commands(typer.main.get_command(app)),
        *_variables(),
        *_routes(),
        *_python(),
        *_connector(),
    }


def _commands(command, path="mmstitch"):
    yield path
    for parameter in command.params:
        yield from (f"{path} {flag}" for flag in parameter.opts if flag.startswith("-"))
    for name, child in getattr(command, "commands", {}).items():
        yield from _commands(child, f"{path} {name}")


def _variables():
    for _, kind in inspect.getmembers(settings, inspect.isclass):
        if issubclass(kind, settings.Settings):
            yield from map(settings.variable, kind.flat_fields())


def _routes():
    for route in create_app(None, None, None, None).routes:
        yield from (f"{method} {route.path}" for method in route.methods)


def _python():
    for name, kind in inspect.getmembers(errors, inspect.isclass):
        if issubclass(kind, errors.MmstitchError):
            yield f"mmstitch.errors.{name} {kind.reason}"
    for name in mmstitch.__all__:
        yield f"mmstitch.{name}"
        yield from _members(f"mmstitch.{name}", getattr(mmstitch, name))


def _connector():
    """vLLM loads the class by name. It is read from source here, since importing it needs vLLM."""
    module = "mmstitch_vllm.connector"
    source = Path(importlib.util.find_spec(module).origin).read_text()
    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef) and "ECConnectorBase" in map(ast.unparse, node.bases):
            yield f"connector {module} {node.name}"
    parameters = f"connector protocol {references.PROTOCOL}: ec_transfer_params"
    yield f"{parameters}.{references.ENCLOSED_ROWS_KEY}"
    for field in references.Reference.model_fields:
        yield f"{parameters}.{references.REFERENCES_KEY}.ITEM.{field}"


def _members(path, kind):
    if inspect.isfunction(kind):
        yield _signature(path, kind)
    elif issubclass(kind, enum.Enum):
        yield from (f"{path}.{member.name} {member.value}" for member in kind)
    elif not issubclass(kind, Exception):
        yield _signature(path, kind)
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        for name in vars(kind).keys() - {field.name for field in fields}:
            if not name.startswith("_"):
                member = getattr(kind, name)
                yield _signature(f"{path}.{name}", member) if callable(member) else f"{path}.{name}"


def _signature(path, function):
    """Open at its end: a later release may add parameters there."""
    parameters = inspect.signature(function).parameters.values()
    words = (
        "*" * (p.kind is p.KEYWORD_ONLY) + p.name + "=" * (p.default is not p.empty)
        for p in parameters
        if p.name != "self"
    )
    return f"{path}({', '.join(words)}"


if __name__ == "__main__":
    print(*sorted(names()), sep="\n")
