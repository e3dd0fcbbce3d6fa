"""The calling end of a gRPC call: channels, error translation, and context propagation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

import grpc

from mmstitch.runtime.call import NAMESPACE_HEADER, REQUEST_ID_HEADER, current_call
from mmstitch.runtime.telemetry.tracing import trace_headers
from mmstitch.runtime.tls import Tls, channel_credentials
from mmstitch.wire.status import from_rpc_error

RECONNECT_SECONDS = 1

_CHANNEL_OPTIONS = (
    # A name that resolves to several replicas spreads its calls over them.
    ("grpc.lb_policy_name", "round_robin"),
    # A proxy that is set for the hub would otherwise get these calls too, even those to loopback.
    ("grpc.enable_http_proxy", 0),
    # The token IDs of a million-token prompt come in one message.
    ("grpc.max_receive_message_length", 64 * 2**20),
    # gRPC's default back-off grows to two minutes, which would outlast a restart by far.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000 * RECONNECT_SECONDS),
    # Notice a peer that vanished without closing its connections.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)


def open_channel(address: str, tls: Tls | None = None, name: str | None = None) -> grpc.aio.Channel:
    """A channel to HOST:PORT. If `address` was resolved from `name`, TLS checks that name."""
    target = f"dns:///{address}"
    if not tls:
        return grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)
    options = (*_CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", name or address))
    return grpc.aio.secure_channel(target, channel_credentials(tls), options)


def onward_headers() -> dict[str, str]:
    """The headers to propagate downstream: the trace context, the request ID and the namespace."""
    headers = trace_headers()
    if call := current_call.get():
        headers[REQUEST_ID_HEADER] = call.id
        headers[NAMESPACE_HEADER] = quote(call.caller.namespace, safe="")
    return headers


def call_options(timeout: float | None = None) -> dict[str, Any]:
    """A stub's arguments for a downstream call: the current request's headers and deadline."""
    call = current_call.get()
    seconds_left = call.seconds_left if call else None
    if seconds_left is not None:
        timeout = seconds_left if timeout is None else min(timeout, seconds_left)
    return {"timeout": timeout, "metadata": tuple(onward_headers().items())}


@contextmanager
def translate_rpc_errors(peer: str) -> Iterator[None]:
    """Turn a gRPC failure inside the block into an MmstitchError that names `peer`."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise from_rpc_error(error, peer) from None
