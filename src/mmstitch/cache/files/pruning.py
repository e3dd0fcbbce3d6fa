"""Chooses which of a store's files to remove: by age, by fingerprint, and to fit a size."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from mmstitch.cache.entry import CorruptEntryError
from mmstitch.cache.files.format import read_preamble
from mmstitch.cache.files.locations import Listed, Location
from mmstitch.cache.files.paths import key_of, key_of_partial

_ABANDONED_SECONDS = 24 * 3600  # a partial file of this age has no writer any more


@dataclass(frozen=True, kw_only=True)
class PruneRules:
    """An entry goes if any rule says so. None turns a rule off."""

    max_age_seconds: float | None = None
    max_bytes: int | None = None
    fingerprints_in_use: Collection[str] | None = None
    namespace: str | None = None  # the only one to look at


@dataclass
class PrunePlan:
    """The files to remove, by the reason, and those that stay."""

    removed: dict[str, list[Listed]] = field(default_factory=lambda: defaultdict(list))
    kept: list[Listed] = field(default_factory=list)
    unused_fingerprints: set[str] = field(default_factory=set)


def plan_pruning(location: Location, rules: PruneRules) -> PrunePlan:
    """It removes nothing. A file that the store did not write is in neither list."""
    now = time.time()
    plan = PrunePlan()
    by_fingerprint: dict[str, list[Listed]] = defaultdict(list)
    for file in location.walk():
        entry_key = key_of(file.path)
        key = entry_key or key_of_partial(file.path)
        if key is None or rules.namespace not in (None, key.namespace):
            continue
        if entry_key:
            by_fingerprint[key.fingerprint].append(file)
        elif now - file.written_at > _ABANDONED_SECONDS:
            plan.removed["unfinished"].append(file)

    for fingerprint, files in by_fingerprint.items():
        if not _is_in_use(location, fingerprint, files, rules.fingerprints_in_use):
            plan.unused_fingerprints.add(fingerprint)
            plan.removed["unused"] += files
            continue
        for file in files:
            if rules.max_age_seconds is not None and now - file.written_at > rules.max_age_seconds:
                plan.removed["old"].append(file)
            else:
                plan.kept.append(file)

    if rules.max_bytes is not None:
        plan.kept.sort(key=lambda file: file.written_at, reverse=True)
        kept_bytes = sum(file.size for file in plan.kept)
        while kept_bytes > rules.max_bytes:
            oldest = plan.kept.pop()
            plan.removed["over_size"].append(oldest)
            kept_bytes -= oldest.size
    return plan


def _is_in_use(
    location: Location, fingerprint: str, files: Sequence[Listed], in_use: Collection[str] | None
) -> bool:
    """Videos and requests' options have fingerprints of their own. Any file names their tower's."""
    if in_use is None or fingerprint in in_use:
        return True
    for listed in files:
        key = key_of(listed.path)
        assert key is not None
        with (
            suppress(FileNotFoundError, CorruptEntryError),
            location.open(listed.path, whole=False) as (file, file_bytes),
        ):
            return read_preamble(key, file, file_bytes).tower_fingerprint in in_use
    return False
