"""An OTLP collector on loopback, built on OpenTelemetry's own messages, that fails as it is told to."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2, logs_service_pb2_grpc


def retry_info():
    """The trailer of a google.rpc.Status whose RetryInfo asks for a millisecond."""

    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    detail = field(1, b"type.googleapis.com/google.rpc.RetryInfo") + field(2, field(1, b"\x10\xc0\x84\x3d"))
    return [("grpc-status-details-bin", field(3, detail))]


class Collector(logs_service_pb2_grpc.LogsServiceServicer):
    """Each entry of `script` answers one request: a status and its trailers, or how many records to reject."""

    def __init__(self, credentials=None):
        self.script, self.tries, self.taken = [], [], []
        self.answering = threading.Event()
        self.answering.set()
        self.server = grpc.server(ThreadPoolExecutor(4))
        logs_service_pb2_grpc.add_LogsServiceServicer_to_server(self, self.server)
        if credentials:
            self.url = f"https://127.0.0.1:{self.server.add_secure_port('127.0.0.1:0', credentials)}"
        else:
            self.url = f"http://127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def Export(self, request, context):
        [resource] = request.resource_logs
        [scope] = resource.scope_logs
        self.resource = {pair.key: pair.value.string_value for pair in resource.resource.attributes}
        self.headers, self.record = dict(context.invocation_metadata()), scope.log_records[-1]
        events = [json.loads(record.body.string_value) for record in scope.log_records]
        self.tries.append([event["metadata"]["sequence"] for event in events])
        self.answering.wait()
        response = logs_service_pb2.ExportLogsServiceResponse()
        match self.script.pop(0) if self.script else None:
            case (code, trailers):
                context.set_trailing_metadata(trailers)
                context.abort(code, "as scripted")
            case int(rejected):
                response.partial_success.rejected_log_records = rejected
                response.partial_success.error_message = "as scripted"
            case None if context.is_active():
                self.taken += events
        return response

    def links(self):
        return {(event["metadata"]["sequence"], event["metadata"]["uid"]) for event in self.taken}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.answering.set()
        self.server.stop(None).wait()
