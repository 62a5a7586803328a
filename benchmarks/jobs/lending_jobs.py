"""Jobs for benchmarks/lending.py. None knows of lending.

    python benchmarks/jobs/lending_jobs.py server|trainer

Each prints `ready`, and then answers each line of its input with a line of JSON.
"""

import hashlib
import json
import os
import select
import sys
import time

import torch


def server():
    """A line has the kind of request, and when each arrives. The answer has their times."""
    import torch_models

    model, token = torch_models.decoder(2048, 14, 8).eval(), torch.randn(8, 1, 2048)
    with torch.no_grad():
        model(token)
        with torch.cuda.graph(decode := torch.cuda.CUDAGraph()):
            model(token)
    eager, done = torch_models.decode_small(), torch.cuda.Event()

    def unsynchronized():
        for _ in range(32):
            decode.replay()
        done.record()
        while not done.query():
            pass

    requests = {
        "decoding": lambda: [(decode.replay(), torch.cuda.synchronize()) for _ in range(32)],
        "short": torch_models.resnet_graph(),
        "eager": lambda: [eager() for _ in range(7)],
        "unsynchronized": unsynchronized,
    }
    for request in requests.values():
        request(), request()
    print("ready", flush=True)
    for line in sys.stdin:
        kind, arrivals = json.loads(line)
        start, times = time.perf_counter(), []
        for arrival in arrivals:
            time.sleep(max(0, start + arrival - time.perf_counter()))
            began = time.perf_counter()
            requests[kind]()
            ended = time.perf_counter()
            times.append((ended - began, ended - start - arrival))
        print(json.dumps(times), flush=True)


def trainer(exact=""):
    """GPT-2 at batch 16 of 512 tokens. A line has the steps to take, or null for until a blank one.

    The answer has when each step ended, and for an `exact` one a digest of the weights.
    """
    import transformers

    if exact:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).train()
        text = torch.randint(0, 50257, (16, 512))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(text, labels=text).loss
        loss.backward()
        optimizer.step()
        loss.item()
        return time.monotonic()

    step(), step(), step()
    print("ready", flush=True)
    with open(0, "rb", buffering=0) as lines:
        for line in lines:
            ends = [step() for _ in range(json.loads(line) or 0)]
            if json.loads(line) is None:
                while not select.select([lines], [], [], 0)[0]:
                    ends.append(step())
                lines.readline()
            weights = (one.detach().cpu().numpy().tobytes() for one in model.parameters())
            digest = hashlib.sha256(b"".join(weights)).hexdigest() if exact else None
            print(json.dumps([ends, digest]), flush=True)


if __name__ == "__main__":
    {"server": server, "trainer": trainer}[sys.argv[1]](*sys.argv[2:])
