"""A model server for tests: `server.py PORT`. It answers with $VERSION, and ends in good order.

With $GIB it holds so much of its simulated GPU, and every request is work there.
"""

import os
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

began, agent = time.monotonic(), None
if gib := int(os.environ.get("GIB", 0)):
    from gpuyard.backend import open_node
    from gpuyard.model.device_name import find_device
    from gpuyard.sim import job, machine
    from gpuyard.sim.agent import Agent

    agent, memory = Agent(), job.Memory(machine.open_store(os.environ["GPUYARD_SIM"]), "narrow")
    agent.use_gpu()
    with open_node(os.environ["GPUYARD_SIM"]) as node:
        memory.take(find_device(os.environ["GPUYARD_DEVICE"], node.gpus()), gib << 30, False, False)
    agent.use_gpu(memory)
    agent.rest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if agent:
            agent.use_gpu()
            agent.rest()
        is_loading = time.monotonic() < began + float(os.environ.get("LOADING_S", 0))
        time.sleep(0.005)
        self.send_response(503 if is_loading else 200)
        self.end_headers()
        self.wfile.write(os.environ.get("VERSION", "").encode())

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer((os.environ.get("ADDRESS", "127.0.0.1"), int(sys.argv[1])), Handler)
server.daemon_threads = False
signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=server.shutdown).start())
print("serving", os.environ.get("VERSION", ""), flush=True)
server.serve_forever(0.05)
server.server_close()
