"""An OpenTelemetry span for each request. It needs the `otel` extra."""

import os
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

# The fields of the log line that OpenTelemetry's conventions have a name for.
_NAMES = {
    "route": "url.path",
    "status": "http.response.status_code",
    "code": "error.type",
    "model": "gen_ai.response.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
}


class Tracer:
    """Spans are exported by the SDK's own thread, from a bounded queue."""

    def __init__(self, endpoint: str) -> None:
        service = {"service.name": os.environ.get("OTEL_SERVICE_NAME", "tercet")}
        self._provider = TracerProvider(resource=Resource.create(service), shutdown_on_exit=False)
        url = f"{endpoint.rstrip('/').removesuffix('/v1/traces')}/v1/traces"
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = self._provider.get_tracer("tercet")

    def record(self, fields: Mapping[str, Any], traceparent: str | None) -> None:
        """A request that has just ended, from the fields of its log line."""
        span = self._tracer.start_span(
            fields["route"] if "model" in fields else "refused",  # a client chooses other paths
            TraceContextTextMapPropagator().extract({"traceparent": traceparent or ""}),
            SpanKind.SERVER,
            {_NAMES.get(name, f"tercet.{name}"): value for name, value in fields.items()},
            start_time=time.time_ns() - int(fields["seconds"] * 1e9),
        )
        if fields["outcome"] == "failed":
            span.set_status(StatusCode.ERROR)
        span.end()

    def flush(self) -> None:
        """This blocks."""
        self._provider.force_flush()
