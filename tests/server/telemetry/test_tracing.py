"""What an operator can follow a request by."""

import http.server
import threading

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests import forking
from tests.server.harness import answer, chat
from tests.support.launch import SERVE
from tests.support.transports import CHAT, open_socket

TRACE, PARENT = "4b" * 16, "0f" * 8


class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        [resource] = ExportTraceServiceRequest.FromString(body).resource_spans
        self.server.spans += [(self.path, span) for span in resource.scope_spans[0].spans]
        self.send_response(200)
        self.end_headers()


async def test_ids_reach_the_log_and_the_span_and_ignored_fields_are_named_once(tiny):
    headers = {"x-request-id": "mine-1", "traceparent": f"00-{TRACE}-{PARENT}-01"}
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        collector.spans, url = [], f"http://127.0.0.1:{collector.server_port}"
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        with forking.launch([*SERVE, tiny, "--otlp-traces-endpoint", url]) as server:
            await answer(server.port, chat(mirostat=0, user="a", unset=None), CHAT, headers)
            await answer(server.port, chat(mirostat=0), CHAT, {"traceparent": "nonsense"})
            async with open_socket(server.port) as socket:
                await socket.send("a", chat(typical_p=1))
                await socket.ending()
            server.process.terminate()
            assert server.process.wait(30) == 0
            (first, second, _), ready = server.events("request"), server.wait_for("ready")
            ignored = [each["field"] for each in server.events("ignoring")]
        collector.shutdown()

    assert (first["client_request_id"], first["trace_id"]) == ("mine-1", TRACE)
    assert "trace_id" not in second
    assert ignored == ["mirostat", "typical_p"]
    assert (ready["dtype"], ready["kv_cache_mib"] > ready["weights_mib"] > 0) == ("bfloat16", True)
    assert ready["chat_format"]
    (path, span), *others = collector.spans
    assert (path, span.name, len(others)) == ("/v1/traces", CHAT, 2)
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    values = {each.key: each.value for each in span.attributes}
    assert values["gen_ai.usage.output_tokens"].int_value == 12
    assert values["tercet.id"].string_value == first["id"]
