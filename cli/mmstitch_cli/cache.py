"""`mmstitch cache`."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from mmstitch import Client, Image, MmstitchError, Video
from mmstitch.client.inputs import as_image
from mmstitch.errors import PermissionDeniedError, UnavailableError
from mmstitch.settings import ClientSettings
from mmstitch.types.cache_reports import CacheStatus, EncoderStats, RedisStats, StoreStats
from mmstitch.types.prompt import parse_sha256
from mmstitch.wire.features import NO_VIDEO_ERRORS, VIDEO
from mmstitch_cli.clients import connect
from mmstitch_cli.units import readable_bytes

Images = Annotated[
    list[str],
    typer.Argument(metavar="FILE|HASH...", help="Image or video files, or their SHA-256."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def stats(settings: ClientSettings, as_json: AsJson = False) -> None:
    """Show each encoder's counts and the state of Redis and the store."""
    with connect(settings) as client:
        replicas = client.cache_stats()
    if as_json:
        print(json.dumps({"replicas": list(map(asdict, replicas))}))
    else:
        for replica in replicas:
            if replica.encoder:
                print(f"encoder {replica.address}\n{_encoder_lines(replica.encoder)}")
        if redis := next((replica.redis for replica in replicas if replica.redis), None):
            print(f"redis\n{_redis_line(redis)}")
        if store := next((replica.store for replica in replicas if replica.store), None):
            print(f"store\n{_store_line(store)}")
    if problems := [f"{replica.address}: {replica.error}" for replica in replicas if replica.error]:
        raise UnavailableError("; ".join(problems))


def has(settings: ClientSettings, images: Images, as_json: AsJson = False) -> None:
    """Say where images and videos are cached. The exit status is 1 if any is not."""
    with connect(settings) as client:
        takes_video = VIDEO in client.info().features
        statuses = [_look_up(client, _hash(name), takes_video) for name in images]
        absent = [status for status in statuses if not _tiers(status)]
        faults = _faults(client) if any(status.in_store is None for status in absent) else []
    if as_json:
        fields = ("sha256", "in_memory", "in_redis", "in_store")
        found = [{name: getattr(status, name) for name in fields} for status in statuses]
        print(json.dumps({"images": found}))
    else:
        for name, status in zip(images, statuses, strict=True):
            print(f"{name}: {_where(status)}")
    share = f"{len(absent)} of {len(statuses)} image(s)"
    if faults:
        raise UnavailableError(f"{share} were not found, but {'; '.join(faults)}")
    if absent:
        raise MmstitchError(f"{share} are not cached")


def rm(settings: ClientSettings, images: Images, as_json: AsJson = False) -> None:
    """Remove images and videos, with their tiles, from every tier and every encoder."""
    hashes = list(map(_hash, images))
    removed: list[str] = []
    failures: dict[str, str] = {}
    with connect(settings) as client:
        for sha256 in dict.fromkeys(hashes):
            eviction = client.evict([Image(sha256=sha256)])
            removed += eviction.removed
            failures |= eviction.failures
    if as_json:
        print(json.dumps({"removed": removed, "failures": failures}))
    else:
        for name, sha256 in zip(images, hashes, strict=True):
            print(f"{name}: {'removed' if sha256 in removed else 'not found'}")
    if failures:
        listed = "; ".join(f"{address} ({error})" for address, error in failures.items())
        raise UnavailableError(f"the images may remain at {listed}")


def _look_up(client: Client, sha256: str, takes_video: bool) -> CacheStatus:
    """A hash does not say whether it is an image's or a video's."""
    (status,) = client.lookup([Image(sha256=sha256)])
    if takes_video and not status.size:
        with suppress(*NO_VIDEO_ERRORS):
            (status,) = client.lookup([Video(sha256=sha256)])
    return status


def _faults(client: Client) -> list[str]:
    """Why tiers do not answer. A lookup does not tell such a store from one that is not set up."""
    try:
        replicas = client.cache_stats()
    except PermissionDeniedError:
        return []
    return list(dict.fromkeys(replica.error for replica in replicas if replica.error))


def _hash(name: str) -> str:
    match = re.fullmatch(r"sha256:(.{0,99})|([0-9a-f]{64})", name, re.IGNORECASE)
    if match and not Path(name).is_file():
        return parse_sha256(match[1] or match[2] or "")
    return hashlib.sha256(as_image(name).data or b"").hexdigest()


def _tiers(status: CacheStatus) -> list[str]:
    held = {"memory": status.in_memory, "redis": status.in_redis, "store": status.in_store}
    return [name for name, has_it in held.items() if has_it]


def _where(status: CacheStatus) -> str:
    is_unanswered = status.in_redis is None and status.in_store is None
    unknown = " (no answer from a Redis or a store)" if is_unanswered else ""
    return (", ".join(_tiers(status)) or "not cached") + unknown


def _encoder_lines(s: EncoderStats) -> str:
    return (
        f"  images  {s.memory_hits} from memory, {s.redis_hits} from Redis, "
        f"{s.store_hits} from the store, {s.joins} joined, {s.misses} encoded\n"
        f"  pieces  {s.pieces_encoded} encoded, {s.pieces_reused} reused; "
        f"{s.queue_tokens} tokens queued\n"
        f"  memory  {s.memory_entries} entries, {readable_bytes(s.memory_bytes)} of "
        f"{readable_bytes(s.memory_limit_bytes)}\n"
        f"  faults  {s.redis_errors} Redis errors, {s.store_errors} store errors, "
        f"{s.corrupt_entries} corrupt entries"
    )


def _redis_line(s: RedisStats) -> str:
    limit = f"of {readable_bytes(s.limit_bytes)}" if s.limit_bytes else "with no limit"
    memory = f"{readable_bytes(s.used_bytes)} {limit}"
    return f"  {s.keys} keys, {memory}, {s.eviction_policy}, {s.evicted_keys} evicted"


def _store_line(s: StoreStats) -> str:
    line = f"{s.entries} entries, {readable_bytes(s.used_bytes)}"
    if s.is_partial:
        line = f"at least {line} (`cache prune --dry-run` counts them all)"
    return f"  {line}" if s.free_bytes is None else f"  {line}, {readable_bytes(s.free_bytes)} free"
