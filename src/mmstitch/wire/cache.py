"""The cache's reports on the wire. The messages' fields have the dataclasses' names."""

from dataclasses import asdict, fields
from typing import Any, TypeVar

from mmstitch.types.cache_reports import (
    CacheStatus,
    EncoderStats,
    RedisStats,
    ReplicaStats,
    StoreStats,
)
from mmstitch.v1 import cache_pb2
from mmstitch.wire.prompts import size_from_proto, size_to_proto
from mmstitch.wire.videos import video_info_from_proto, video_info_to_proto

_Stats = TypeVar("_Stats", EncoderStats, RedisStats)


def status_to_proto(status: CacheStatus) -> cache_pb2.CacheStatus:
    values = asdict(status)
    if status.size:
        values["size"] = size_to_proto(status.size)
    if status.video:
        values["video"] = video_info_to_proto(status.video)
    return cache_pb2.CacheStatus(**values)


def status_from_proto(status: cache_pb2.CacheStatus) -> CacheStatus:
    return CacheStatus(
        sha256=status.sha256,
        size=size_from_proto(status.size) if status.HasField("size") else None,
        has_more_frames=status.has_more_frames,
        in_memory=status.in_memory,
        in_redis=status.in_redis if status.HasField("in_redis") else None,
        in_store=status.in_store if status.HasField("in_store") else None,
        redis_bytes=status.redis_bytes,
        video=video_info_from_proto(status.video) if status.HasField("video") else None,
    )


def stats_to_proto(stats: ReplicaStats) -> cache_pb2.ReplicaStats:
    return cache_pb2.ReplicaStats(**asdict(stats))


def stats_from_proto(stats: cache_pb2.ReplicaStats) -> ReplicaStats:
    return ReplicaStats(
        address=stats.address,
        encoder=_copy_fields(EncoderStats, stats.encoder) if stats.HasField("encoder") else None,
        redis=_copy_fields(RedisStats, stats.redis) if stats.HasField("redis") else None,
        error=stats.error or None,
        store=_store_from_proto(stats.store) if stats.HasField("store") else None,
    )


def _store_from_proto(store: cache_pb2.StoreStats) -> StoreStats:
    free_bytes = store.free_bytes if store.HasField("free_bytes") else None
    return StoreStats(store.entries, store.used_bytes, free_bytes, store.is_partial)


def _copy_fields(kind: type[_Stats], message: Any) -> _Stats:
    return kind(**{field.name: getattr(message, field.name) for field in fields(kind)})
