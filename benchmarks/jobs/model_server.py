"""An HTTP server for a model of torch_models.py, and a client that keeps it busy.

    python benchmarks/jobs/model_server.py serve MODEL PORT
    python benchmarks/jobs/model_server.py load PORT SECONDS

The client sends one request at a time. It prints its rate as it goes, and JSON at the end.
"""

import http.client
import json
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer


def serve(model, port):
    import torch_models

    step = getattr(torch_models, model)()
    step()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            step()
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")

    server = HTTPServer(("127.0.0.1", int(port)), Handler)
    print("ready", flush=True)
    server.serve_forever()


def load(port, seconds):
    connection = http.client.HTTPConnection("127.0.0.1", int(port))
    connection.connect()
    took, shown, count = [], time.perf_counter(), 0
    end = shown + float(seconds)
    while (start := time.perf_counter()) < end:
        if start - shown >= 0.25:
            print(f"{(len(took) - count) / (start - shown):.1f} requests/s", flush=True)
            shown, count = start, len(took)
        connection.request("POST", "/")
        connection.getresponse().read()
        took.append(time.perf_counter() - start)
    p99_ms = 1000 * sorted(took)[int(0.99 * len(took))]
    print(json.dumps({"rate": len(took) / float(seconds), "p99_ms": p99_ms}))


if __name__ == "__main__":
    {"serve": serve, "load": load}[sys.argv[1]](*sys.argv[2:])
