"""Prints docs/settings.md from the settings classes."""

from typing import Literal, get_args, get_origin

from mmstitch import settings
from mmstitch_cli.options import as_text

USERS = {
    "gateway": settings.GatewaySettings,
    "tokenizer": settings.TokenizerSettings,
    "encoder": settings.EncoderSettings,
    "up": settings.UpSettings,
    "embed": settings.EmbedSettings,
    "tokenize": settings.TokenizeSettings,
    "ask, cache": settings.ClientSettings,
    "cache prune": settings.PruneSettings,
    "bench": settings.BenchSettings,
    "warm": settings.WarmSettings,
    "connector": settings.ConnectorSettings,
}

rows: dict[tuple[str, str, str], list[str]] = {}
for user, kind in USERS.items():
    for name, field in kind.flat_fields().items():
        default = "required" if field.is_required() else as_text(field.default)
        meaning = field.description or ""
        if get_origin(field.annotation) is Literal:
            meaning += " One of " + ", ".join(get_args(field.annotation)) + "."
        rows.setdefault((settings.flag(name), default, meaning), []).append(user)

print("""# Settings

<!-- Written by `make docs` from src/mmstitch/settings. -->

A flag such as `--redis-url` is also the variable `MMSTITCH_REDIS_URL`, and the flag wins. Give
secrets as variables: other users can read a process's arguments. Sizes are in bytes. The connector
inside vLLM takes no flags.

| Flag | Default | For | Meaning |
|---|---|---|---|""")
for (name, default, meaning), users in sorted(rows.items()):
    literal = meaning.replace("*", "&ast;").replace("<", "&lt;")
    print(f"| `{name}` | {default} | {', '.join(users)} | {literal} |")
