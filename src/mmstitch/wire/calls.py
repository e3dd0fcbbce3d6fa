"""Both ends of a gRPC call: channels, error translation, and deadlines that pass down."""

import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import grpc

from mmstitch.errors import MmstitchError, unforeseen_error
from mmstitch.wire.status import from_rpc_error, to_status

logger = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)

_CHANNEL_OPTIONS = (
    # A name that resolves to several replicas spreads its calls over them.
    ("grpc.lb_policy_name", "round_robin"),
    # A proxy that is set for the hub would otherwise get these calls too, even those to loopback.
    ("grpc.enable_http_proxy", 0),
    # The token IDs of a million-token prompt come in one message.
    ("grpc.max_receive_message_length", 64 * 2**20),
    # gRPC's default back-off grows to two minutes, which would outlast a restart by far.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Notice a peer that vanished without closing its connections.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(f"dns:///{address}", _CHANNEL_OPTIONS)


def time_left() -> float | None:
    """Seconds until the deadline of the call being answered, for the calls that it makes."""
    deadline = _deadline.get()
    return None if deadline is None else max(0, deadline - time.monotonic())


@contextmanager
def calling(peer: str) -> Iterator[None]:
    """Around a call: its failures become our errors."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise from_rpc_error(error, peer) from None


@asynccontextmanager
async def answering(context: Context) -> AsyncIterator[None]:
    """Around a handler's body: our errors become statuses."""
    remaining = context.time_remaining()
    _deadline.set(None if remaining is None else time.monotonic() + remaining)
    try:
        yield
    except MmstitchError as error:
        await context.abort_with_status(to_status(error))
    except Exception:
        logger.exception("a call failed")
        await context.abort_with_status(to_status(unforeseen_error()))
