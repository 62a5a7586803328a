"""Jobs for benchmarks/parking.py. None knows of parking.

    python benchmarks/jobs/parked_jobs.py KIND

It prints `ready`, and then answers each line `STEPS SECONDS`: it takes that many steps, or more
until the time is over, and prints how many it took and a digest of its state.
"""

import hashlib
import os
import subprocess
import sys
import time

MIB = 1 << 20


def digest(array):
    return hashlib.sha256(array.tobytes()).hexdigest()[:16]


def training(graph=False):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch

    torch.manual_seed(0)
    layers = [torch.nn.Linear(2048, 2048, device="cuda") for _ in range(8)]
    model = torch.nn.Sequential(*(part for one in layers for part in (one, torch.nn.Tanh())))
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, capturable=graph)
    inputs = torch.randn(256, 2048, device="cuda")

    def step():
        optimizer.zero_grad(set_to_none=False)
        (model(inputs) - inputs).square().mean().backward()
        optimizer.step()

    def state():
        words = torch.cat([p.detach().flatten() for p in model.parameters()]).view(torch.int32)
        return digest(words.view(-1, 2048).sum(0).cpu().numpy())

    if not graph:
        return step, state
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        step()
    return lambda: (captured.replay(), torch.cuda.synchronize()), state


def graph():
    return training(graph=True)


def expandable():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    return training()


def jax():
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
    import jax
    import numpy as np

    weights = [0.02 * jax.random.normal(jax.random.key(0), (8, 2048, 2048))]
    inputs = jax.random.normal(jax.random.key(1), (256, 2048))

    def loss(layers):
        outputs = inputs
        for layer in layers:
            outputs = jax.numpy.tanh(outputs @ layer)
        return jax.numpy.square(outputs - inputs).mean()

    update = jax.jit(lambda layers: layers - 0.1 * jax.grad(loss)(layers))
    words = jax.jit(lambda layers: layers.view("int32").sum((0, 1)))

    def step():
        weights[0] = update(weights[0]).block_until_ready()

    return step, lambda: digest(np.asarray(words(weights[0])))


def cupy():
    import cupy

    field = cupy.arange(64 * MIB, dtype="uint32")

    def step():
        field[:] = field * 1664525 + cupy.roll(field, 1)
        cupy.cuda.get_current_stream().synchronize()

    return step, lambda: digest(field.reshape(-1, 2048).sum(0).get())


def workers():
    """Three processes of other kinds."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    kinds = ("training", "expandable", "cupy")
    children = [subprocess.Popen([sys.executable, __file__, kind], **pipes) for kind in kinds]

    def all_do(steps):
        for child in children:
            print(steps, 0, file=child.stdin)
        return "".join(child.stdout.readline().split()[1] for child in children)

    for child in children:
        child.stdout.readline()
    return lambda: all_do(1), lambda: all_do(0)


def tensors():
    """8 GiB, or as many as the next argument says, in blocks of 128 MiB. A step reads them all."""
    import torch

    count = int(8 * float(sys.argv[2])) if sys.argv[2:] else 64
    blocks = [torch.full((32 * MIB,), n, dtype=torch.int32, device="cuda") for n in range(count)]

    def step():
        found = torch.stack([block.amax() for block in blocks]).tolist()
        assert found == list(range(count))

    return step, lambda: "-"


def launches():
    """Bound by the CPU's time to launch."""
    import torch

    one = torch.zeros(1, device="cuda")

    def step():
        for _ in range(100):
            one.add_(1)

    return step, lambda: str(one.item())


if __name__ == "__main__":
    step, state = globals()[sys.argv[1]]()
    step(), state()
    print("ready", flush=True)
    for line in sys.stdin:
        steps, seconds = map(float, line.split())
        taken, end = 0, time.perf_counter() + seconds
        while taken < steps or time.perf_counter() < end:
            step()
            taken += 1
        print(taken, state(), flush=True)
