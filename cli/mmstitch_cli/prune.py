"""`mmstitch cache prune`."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from typing import Annotated

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from mmstitch.cache.files.locations import Listed, Location, open_location
from mmstitch.cache.files.pruning import PrunePlan, PruneRules, plan_pruning
from mmstitch.errors import SetupError, UnavailableError
from mmstitch.settings import ClientSettings, PruneSettings
from mmstitch_cli.clients import connect
from mmstitch_cli.units import readable_bytes

_SECONDS_PER_DAY = 24 * 3600
_REMOVERS = 16  # each removal from a bucket is a round trip
_SIZE = re.compile(r"[0-9]*\.?[0-9]+ *[A-Za-z]+")
_REASONS = {
    "old": "too old",
    "unused": "of unused fingerprints",
    "over_size": "over the size",
    "unfinished": "left by unfinished writes",
}


def prune(
    settings: PruneSettings,
    older_than_days: Annotated[
        float | None, typer.Option(min=0, metavar="N", help="Remove what was written before then.")
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Remove the oldest until the rest fit, as in 500GB."),
    ] = None,
    unused: Annotated[
        bool,
        typer.Option(
            "--unused", help="Remove the entries of towers that the gateway's fleet lacks."
        ),
    ] = False,
    keep_fingerprint: Annotated[
        list[str] | None,
        typer.Option(metavar="HEX", help="With --unused: the tower of another fleet, to keep."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Remove entries from the durable store. It works on --store-url itself, not by a gateway."""
    url = settings.store.store_url
    if not url:
        raise SetupError("name the store with --store-url")
    if older_than_days is None and max_size is None and not (unused or dry_run):
        raise SetupError("say what to remove: --older-than-days, --max-size or --unused")
    if keep_fingerprint and not unused:
        raise SetupError("--keep-fingerprint is for --unused")
    rules = PruneRules(
        max_age_seconds=None if older_than_days is None else older_than_days * _SECONDS_PER_DAY,
        max_bytes=None if max_size is None else _parse_size(max_size),
        fingerprints_in_use=_in_use(settings.client, keep_fingerprint or []) if unused else None,
        namespace=settings.client.namespace,
    )
    location = open_location(url, settings.store.store_timeout_seconds)
    try:
        plan = plan_pruning(location, rules)
        if not dry_run:
            _remove(location, list(chain.from_iterable(plan.removed.values())))
    except Exception as error:  # each file system has errors of its own
        raise UnavailableError(f"the store at {url} failed: {error}") from None
    print(json.dumps(_as_json(plan, dry_run)) if as_json else _as_text(plan, dry_run))


def _parse_size(text: str) -> int:
    """Strict, since a size that is read too small empties the store.

    ByteSize alone takes "1,500GB" for one byte, and a number whose unit was forgotten for bytes.
    """
    if _SIZE.fullmatch(text.strip()):
        with suppress(ValidationError):
            return TypeAdapter(ByteSize).validate_python(text)
    raise SetupError(f"--max-size is a number and a unit, such as 500GB or 1.5TiB, not {text!r}")


def _in_use(settings: ClientSettings, kept: Sequence[str]) -> set[str]:
    """Every encoder must answer: the one that does not may have the only tower of its kind."""
    in_use = {fingerprint.strip().lower() for fingerprint in kept}
    for fingerprint in in_use:
        if not re.fullmatch("[0-9a-f]{32}", fingerprint):
            raise SetupError(f"--keep-fingerprint is 32 hexadecimal digits, not {fingerprint!r}")
    with connect(settings) as client:
        replicas = client.cache_stats()
    if not replicas:
        raise UnavailableError("the gateway has no encoder, so nothing shows what is in use")
    for replica in replicas:
        if not (replica.encoder and replica.encoder.fingerprint):
            cause = replica.error or "it, or the gateway, is of release 0.1"
            raise UnavailableError(f"{replica.address} does not tell its fingerprint: {cause}")
        in_use.add(replica.encoder.fingerprint)
    return in_use


def _remove(location: Location, files: Sequence[Listed]) -> None:
    def remove_share(start: int) -> None:
        for file in files[start::_REMOVERS]:
            location.remove(file.path)

    with ThreadPoolExecutor(_REMOVERS) as threads:
        list(threads.map(remove_share, range(_REMOVERS)))


def _totals(files: Sequence[Listed]) -> dict[str, int]:
    return {"files": len(files), "bytes": sum(file.size for file in files)}


def _as_json(plan: PrunePlan, dry_run: bool) -> dict[str, object]:
    return {
        "dry_run": dry_run,
        "removed": {reason: _totals(plan.removed[reason]) for reason in _REASONS},
        "kept": _totals(plan.kept),
        "unused_fingerprints": sorted(plan.unused_fingerprints),
    }


def _as_text(plan: PrunePlan, dry_run: bool) -> str:
    def amount(files: Sequence[Listed]) -> str:
        return f"{len(files)} file(s), {readable_bytes(_totals(files)['bytes'])}"

    verb = "would remove" if dry_run else "removed"
    lines = [
        f"{verb} {amount(plan.removed[reason])}: {words}"
        for reason, words in _REASONS.items()
        if plan.removed[reason]
    ]
    lines += [f"unused: {fingerprint}" for fingerprint in sorted(plan.unused_fingerprints)]
    return "\n".join([*lines, f"{'would keep' if dry_run else 'kept'} {amount(plan.kept)}"])
