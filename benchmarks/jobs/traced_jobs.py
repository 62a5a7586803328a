"""Jobs that tracing could slow or harm: traced_jobs.py NAME. Each prints a figure last."""

import json
import os
import sys
import tempfile
import time
from contextlib import nullcontext


def repeated(step, seconds):
    steps, began = 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        step()
        steps += 1
    return steps / (time.perf_counter() - began)


def launch_bound(with_profiler=False):
    """ResNet-50 at batch 1, on one CPU. It starts CUDA once it has read a line."""
    import torch
    import torch_models

    input("ready\n")
    step = torch_models.inference(torch_models.resnet50(), 1, 3, 224, 224)
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    repeated(step, 0.7)
    with torch.profiler.profile(with_stack=True) if with_profiler else nullcontext():
        print(repeated(step, 1 if with_profiler else 4), flush=True)
        os._exit(0) if with_profiler else None  # it would take a minute over its events


def tiny_launches():
    """The microseconds of its own CPU time that a launch takes. It begins as launch_bound does."""
    import torch

    input("ready\n")
    x = torch.ones(16, device="cuda")

    def step():
        for _ in range(100):
            x.relu_()

    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    repeated(step, 2)
    began, cpu_began = time.perf_counter(), time.thread_time()
    launches = 100 * repeated(step, 14) * (time.perf_counter() - began)
    print(1e6 * (time.thread_time() - cpu_began) / launches, flush=True)


def profiled():
    launch_bound(with_profiler=True)


def torch_profiler():
    """The kernels that its own profiler finds, of 100."""
    import torch

    x = torch.ones(2048, 2048, device="cuda")
    repeated(lambda: (x @ x).sum().item(), 2)
    with torch.profiler.profile() as profile:
        for _ in range(100):
            x.add_(1)
        torch.cuda.synchronize()
    print(sum(event.device_type.name == "CUDA" for event in profile.events()))


def jax_profiler():
    """The same."""
    import glob
    import gzip

    import jax

    step, x = jax.jit(lambda x: x + 1), jax.numpy.ones((2048, 2048))
    repeated(lambda: step(x).block_until_ready(), 2)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, create_perfetto_trace=True):
            for _ in range(100):
                step(x).block_until_ready()
        (path,) = glob.glob(f"{folder}/**/perfetto_trace.json.gz", recursive=True)
        with gzip.open(path) as file:
            events = json.load(file)["traceEvents"]
    print(sum("kernel_details" in event.get("args", {}) for event in events))


def captures():
    """It keeps capturing and replaying graphs, and prints how many gave a wrong sum."""
    import torch

    x, wrong = torch.zeros(1, device="cuda"), []

    def capture():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(2000):
                x.add_(1)
        x.zero_()
        for _ in range(5):
            graph.replay()
        wrong.append(x.item() != 10_000)

    repeated(capture, 4)
    print(sum(wrong), "of", len(wrong))


def ranks():
    """Under torchrun."""
    import torch

    x = torch.ones(4096, 4096, device="cuda")

    def step():
        (x @ x).sum().item()
        time.sleep(0.02)

    print(repeated(step, 3))


def notebook():
    """It records a block before a profiler of its own, one around it, and one after it."""
    import torch

    import gpuyard

    x = torch.ones(4096, 4096, device="cuda")

    def step():
        (x @ x).sum().item()
        time.sleep(0.005)

    def profile():
        with torch.profiler.profile() as profiler:
            x.add_(1).sum().item()
        print(sum(event.device_type.name == "CUDA" for event in profiler.events()), "by PyTorch")

    for is_inside in (False, True, False):
        with gpuyard.open_node() as node, gpuyard.record(node) as recording:
            repeated(step, 2.5)
            if is_inside:
                profile()
        report = recording.report()
        print([(one.line, one.idle_share) for one in report.devices[0].stalls], *report.notes)
    profile()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
