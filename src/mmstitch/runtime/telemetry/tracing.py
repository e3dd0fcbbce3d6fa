"""OpenTelemetry. Without an exporter, a caller's trace context is still passed on."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

from opentelemetry import propagate, trace

_tracer = trace.get_tracer("mmstitch")
_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def start_tracing(component: str) -> None:
    """Export spans, if OpenTelemetry's own variables say where to."""
    if not any(map(os.environ.get, _ENDPOINTS)):
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    name = os.environ.get("OTEL_SERVICE_NAME") or f"mmstitch-{component}"
    provider = TracerProvider(resource=Resource.create({"service.name": name}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)


@contextmanager
def span(name: str, caller_headers: Mapping[str, str] | None = None) -> Iterator[trace.Span]:
    """Trace a block. With `caller_headers`, it is a server span in the caller's trace.

    It records no exception, because an error's message may quote the request.
    """
    is_call = caller_headers is not None
    with _tracer.start_as_current_span(
        name,
        context=propagate.extract(caller_headers) if is_call else None,
        kind=trace.SpanKind.SERVER if is_call else trace.SpanKind.INTERNAL,
        record_exception=False,
        set_status_on_exception=False,
    ) as current:
        yield current


def span_if_traced(name: str) -> AbstractContextManager[object]:
    """`span` for a step of a request. Even a span that goes nowhere slows a small image's steps."""
    return span(name) if trace.get_current_span().is_recording() else nullcontext()


def trace_headers() -> dict[str, str]:
    headers: dict[str, str] = {}
    propagate.inject(headers)
    return headers


def trace_id() -> str | None:
    context = trace.get_current_span().get_span_context()
    return trace.format_trace_id(context.trace_id) if context.is_valid else None
