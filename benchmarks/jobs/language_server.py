"""A model of 4 GiB with random weights, which answers a chat request with four greedy tokens.

python benchmarks/jobs/language_server.py PORT
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from torch import nn

WORDS, WIDTH, LAYERS = 1000, 4096, 11

torch.manual_seed(0)
torch.set_default_dtype(torch.bfloat16)
with torch.device("cuda"):
    shape = {"nhead": 32, "dim_feedforward": 4 * WIDTH, "batch_first": True}
    layers = [nn.TransformerEncoderLayer(WIDTH, **shape) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.Linear(WIDTH, WORDS)).eval()


class Handler(BaseHTTPRequestHandler):
    @torch.inference_mode()
    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        tokens = [int(word[1:]) for word in asked["messages"][0]["content"].split()]
        for _ in range(asked["max_tokens"]):
            tokens.append(model(torch.tensor([tokens], device="cuda"))[0, -1].argmax().item())
        message = {"content": " ".join(f"w{token}" for token in tokens)}
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())


HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
