"""A whole run: its set-up, and its summary."""

import json
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import webencodings

from mmstitch import MmstitchError
from mmstitch.errors import PermissionDeniedError, SetupError, UnavailableError, UnsupportedError
from mmstitch.settings import WarmSettings
from mmstitch.types.cache_reports import ReplicaStats
from mmstitch.wire.features import VIDEO, WARM_BATCH
from mmstitch_cli.clients import connect
from mmstitch_cli.units import readable_bytes
from mmstitch_cli.warm.fetching import Fetcher
from mmstitch_cli.warm.items import Item, Status
from mmstitch_cli.warm.ledger import Ledger
from mmstitch_cli.warm.names import Columns
from mmstitch_cli.warm.progress import Progress
from mmstitch_cli.warm.sources import Shard, Sources
from mmstitch_cli.warm.warmer import Warmer
from mmstitch_cli.warm.workers import Workers


@dataclass(frozen=True)
class WarmOptions:
    """The arguments of `mmstitch warm` that are not settings."""

    sources: Sequence[str]
    report: Path | None
    shard: str
    columns: Columns
    encoding: str
    dry_run: bool
    allow_eviction: bool


def run(settings: WarmSettings, options: WarmOptions, as_json: bool) -> None:
    shard = _parse_shard(options.shard)
    if webencodings.lookup(options.encoding) is None:
        raise SetupError(f"--encoding: {options.encoding!r} is not known; try windows-1252")
    with Ledger(options.report) as ledger, connect(settings.client) as client:
        try:
            replicas = client.cache_stats()  # which also fails at once on a wrong address
            needs_target = options.dry_run or not options.allow_eviction
            target = _find_target(replicas) if needs_target else None
        except PermissionDeniedError:
            if options.dry_run or options.allow_eviction or settings.client.namespace:
                raise
            target = None  # any key may warm its own namespace
        features = client.info().features
        takes_video = VIDEO in features
        warmer = Warmer(
            client=client,
            ledger=ledger,
            takes_video=takes_video,
            takes_batches=WARM_BATCH in features and not options.dry_run,
            fills_store=bool(target and target.is_store),
            dry_run=options.dry_run,
            allow_eviction=options.allow_eviction,
            patience_seconds=settings.patience_seconds,
            stopping=threading.Event(),
        )
        sources = Sources(
            fetcher=Fetcher(settings, takes_video),
            shard=shard,
            columns=options.columns,
            encoding=options.encoding,
            replay=warmer.replay,
            on_opening=ledger.forget_failures,
        )
        progress = Progress(partial(_count, sources, options.sources))
        try:
            Workers(warmer, settings.concurrency, progress).run(sources.items(options.sources))
        finally:
            warmer.stopping.set()
            progress.close()
            _summarise(
                progress, client.uploaded_bytes, target if options.dry_run else None, as_json
            )
    progress.explain_if_empty()
    if failed := progress.statuses[Status.FAILED]:
        raise MmstitchError(f"{failed} source(s) failed; each is listed above")


def _parse_shard(text: str) -> Shard:
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if match:
        index, count = map(int, match.groups())
        if count > 0 and index <= count:
            # N/N is 0/N, so both ways of counting cover everything once.
            return Shard(index % count, count)
    raise SetupError(f"--shard is I/N, with I from 0 to N-1 or from 1 to N, not {text!r}")


@dataclass(frozen=True)
class _Target:
    """The tier that a run fills: the store if the encoders have one, and else Redis."""

    is_store: bool
    room_bytes: int | None  # None if it has no limit


def _find_target(replicas: Sequence[ReplicaStats]) -> _Target:
    for replica in replicas:
        if replica.store:
            return _Target(is_store=True, room_bytes=replica.store.free_bytes)
    for replica in replicas:
        if replica.redis and not replica.error:  # an error beside it is the store's
            return _Target(is_store=False, room_bytes=replica.redis.room_bytes)
    for replica in replicas:
        if replica.error:
            raise UnavailableError(replica.error)
    raise UnsupportedError(
        "the encoders have no Redis to warm (--redis-url), and no store (--store-url)"
    )


def _count(sources: Sources, names: Sequence[str]) -> int | None:
    """Count the items by a second walk. None for a pipe or an archive, which is read once."""
    archives: list[str] = []

    def note_archive(name: str, stamp: str | None) -> list[Item]:
        archives.append(name)
        return []

    if "-" in names or any(Path(name).is_fifo() for name in names if len(name) < 255):
        return None
    walker = replace(sources, replay=note_archive, on_opening=lambda name: None)
    count = sum(1 for _ in walker.items(names))
    return None if archives else count


def _summarise(
    progress: Progress, uploaded_bytes: int, target: _Target | None, as_json: bool
) -> None:
    """Print the run's totals. `target` is given for a dry run."""
    shown = [status for status in Status if target or status is not Status.MISSING]
    counts: dict[str, int | None] = {status: progress.statuses[status] for status in shown}
    text = ", ".join(f"{count} {status}" for status, count in counts.items())
    if target:
        counts |= {"needed_bytes": progress.needed_bytes, "room_bytes": target.room_bytes}
        place = "in the store" if target.is_store else "of Redis memory"
        text += f"; the missing need {readable_bytes(progress.needed_bytes)} {place}, and "
        if target.room_bytes is None:
            text += f"{'it' if target.is_store else 'Redis'} has no limit"
        else:
            text += f"there is room for {readable_bytes(target.room_bytes)}"
    else:
        counts["uploaded_bytes"] = uploaded_bytes
        text += f"; {readable_bytes(uploaded_bytes)} uploaded"
    print(json.dumps(counts) if as_json else text, flush=True)
