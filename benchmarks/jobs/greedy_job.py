"""A job that takes all it can: python benchmarks/jobs/greedy_job.py torch|graph|cupy|jax

It says the total memory that it sees. At a line of input it works for a second, says so, and then
allocates until that fails. `greedy_job.cu` does the same in plain CUDA.
"""

import sys
import time

CHUNK = 1 << 26


def with_torch(graph):
    import torch

    a, recorded = torch.randn(4096, 4096, device="cuda"), torch.cuda.CUDAGraph()
    a @ a
    with torch.cuda.graph(recorded):
        a @ a

    def step():
        recorded.replay() if graph else a @ a
        torch.cuda.synchronize()

    return torch.cuda.mem_get_info()[1], step, lambda: a.new_empty(CHUNK // 4)


def with_cupy():
    import cupy

    a = cupy.empty((4096, 4096), cupy.float32)
    total = cupy.cuda.runtime.memGetInfo()[1]
    return total, lambda: (a @ a).device.synchronize(), lambda: cupy.empty(CHUNK, cupy.uint8)


def with_jax():
    import jax

    a = jax.numpy.ones((4096, 4096))
    pool = jax.devices()[0].memory_stats()["bytes_limit"]
    return pool / 0.75, lambda: (a @ a).block_until_ready(), lambda: (a + 1).block_until_ready()


BUILDERS = {
    "torch": lambda: with_torch(graph=False),
    "graph": lambda: with_torch(graph=True),
    "cupy": with_cupy,
    "jax": with_jax,
}
total, step, allocate = BUILDERS[sys.argv[1]]()
step()
print(int(total), flush=True)
input()
end = time.monotonic() + 1
while time.monotonic() < end:
    step()
print("worked", flush=True)
held = []
try:
    while True:
        held.append(allocate())
except Exception as error:
    print(type(error).__name__, flush=True)
sys.stdin.read()
