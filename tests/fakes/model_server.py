"""An HTTP server with vLLM's metrics, whose requests take as long as the stand-in GPU's setting says."""

import os
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from gpus import Host
from prometheus_client import Counter, Gauge, Histogram, generate_latest

card = Host.at(os.environ["FAKE_NVML"]).cards[0]
latency = Histogram("vllm:e2e_request_latency_seconds", "", ["model_name", "engine"], buckets=(0.01, 0.05, 0.5, 2.0))
tokens = Counter("vllm:generation_tokens", "", ["model_name"])
Gauge("vllm:num_requests_waiting", "", ["model_name"]).labels("tiny")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/metrics":
            with latency.labels("tiny", self.path).time():
                time.sleep(0.02 * card.slowdown)
            tokens.labels("tiny").inc(10)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(generate_latest() if self.path == "/metrics" else b"")

    def log_message(self, *_):
        pass


signal.signal(signal.SIGTERM, lambda *_: os.abort() if "aborts" in sys.argv else os._exit(7))
server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
print("listening", flush=True)
server.serve_forever()
