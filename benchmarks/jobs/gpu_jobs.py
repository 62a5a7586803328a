"""PyTorch and CUDA loads for the benchmarks. Each builder returns a function that does one step.

Run by itself, this is a small inference job:

    python benchmarks/jobs/gpu_jobs.py resnet50_batch_1 10
"""

import sys
import time

import torch
from torch import nn

BF16 = torch.bfloat16

_SPIN = """
extern "C" __global__ void spin(float *out, long long cycles) {
    float x = threadIdx.x;
    for (long long start = clock64(); clock64() - start < cycles;)
        for (int i = 0; i < 256; i++) x = x * 1.0001f + 0.5f;
    out[blockIdx.x] = x;
}"""


def rand(*shape, dtype=BF16):
    return torch.randn(*shape, device="cuda", dtype=dtype)


def spin(blocks, duty=1.0, busy_log=None):
    """`blocks` blocks, one to an SM, for `duty` of the time. Kernel times go to `busy_log`."""
    import cupy

    kernel, out = cupy.RawKernel(_SPIN, "spin"), cupy.zeros(blocks, cupy.float32)
    start, end = cupy.cuda.Event(), cupy.cuda.Event()

    def step():
        start.record()
        kernel((blocks,), (512,), (out, cupy.int64(10_000_000)))
        end.record()
        end.synchronize()
        busy_s = cupy.cuda.get_elapsed_time(start, end) / 1000
        if busy_log is not None:
            busy_log.append(busy_s)
        if duty < 1:
            time.sleep(busy_s * (1 / duty - 1))

    return step


def matmul(size, dtype):
    a, b = rand(size, size, dtype=dtype), rand(size, size, dtype=dtype)
    return lambda: [a @ b for _ in range(4)]


def vector_add():
    a, b = rand(1 << 29, dtype=torch.float32), rand(1 << 29, dtype=torch.float32)
    return lambda: [a.add_(b) for _ in range(4)]


def host_to_device():
    host = torch.empty(1 << 28, dtype=torch.uint8).pin_memory()
    device = torch.empty_like(host, device="cuda")
    return lambda: [device.copy_(host, non_blocking=True) for _ in range(4)]


def tiny_kernels():
    x = rand(32)
    return lambda: [x.add_(1) for _ in range(100)]


def inference(model, *shape, dtype=BF16):
    model, x = model.to("cuda", dtype).eval(), rand(*shape, dtype=dtype)
    return torch.no_grad()(lambda: model(x))


def training(model, *shape, loader_s=0.0):
    model, x = model.to("cuda", BF16), rand(*shape)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)

    def step():
        if loader_s:
            time.sleep(loader_s)
        optimizer.zero_grad()
        model(x).float().square().mean().backward()
        optimizer.step()

    return step


def mlp(width, layers=8):
    with torch.device("cuda"):
        return nn.Sequential(
            *(m for _ in range(layers) for m in (nn.Linear(width, width), nn.ReLU()))
        )


def encoder(width, layers):
    with torch.device("cuda"):
        block = nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True)
        return nn.TransformerEncoder(block, layers)


def vision(name):
    import torchvision

    with torch.device("cuda"):
        return torchvision.models.get_model(name)


def apply(function, *shape, dtype=torch.float32):
    x = rand(*shape, dtype=dtype)
    return lambda: function(x)


def attention(x):
    return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)


def gather():
    table, rows = rand(1 << 22, 128), torch.randint(1 << 22, (1 << 16, 32), device="cuda")
    return lambda: nn.functional.embedding_bag(rows, table)


def wide_then_narrow():
    """The hardest case for the counters: full-width kernels between long ones on a single SM."""
    a = rand(4096, 4096)
    return lambda: [(a @ a, torch.cuda._sleep(1_500_000)) for _ in range(4)]


def graphed(step, host_s=0.0):
    """`step` replayed from a CUDA graph, after `host_s` of work on the host."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()

    def replay(_keeps_tensors=step):
        end = time.perf_counter() + host_s
        while time.perf_counter() < end:
            pass
        graph.replay()

    return replay


# With library_jobs.py and ordinary_jobs.py, the jobs that the slowdown model was tuned on.
TUNING = {
    "bf16_matmul": lambda: matmul(8192, BF16),
    "fp32_matmul": lambda: matmul(4096, torch.float32),
    "vector_add": vector_add,
    "tiny_kernels": tiny_kernels,
    "mlp_batch_1": lambda: inference(mlp(1024), 1, 1024),
    "mlp_batch_256": lambda: inference(mlp(4096), 256, 4096),
    "mlp_batch_4096": lambda: inference(mlp(4096), 4096, 4096),
    "wide_mlp_batch_1": lambda: inference(mlp(16384), 1, 16384),
    "resnet50_batch_1": lambda: inference(vision("resnet50"), 1, 3, 224, 224),
    "resnet50_batch_16": lambda: inference(vision("resnet50"), 16, 3, 224, 224),
    "encoder_batch_8": lambda: inference(encoder(768, 12), 8, 128, 768),
    "lstm": lambda: inference(nn.LSTM(512, 512, 2), 128, 32, 512, dtype=torch.float16),
    "sort": lambda: apply(torch.sort, 1 << 26),
    "fft": lambda: apply(torch.fft.rfft2, 64, 1024, 1024),
    "attention": lambda: apply(attention, 8, 16, 4096, 128, dtype=BF16),
    "slow_loader": lambda: training(mlp(4096), 4096, 4096, loader_s=0.03),
    "fp64_matmul": lambda: matmul(4096, torch.float64),
    "vit_batch_1": lambda: inference(vision("vit_b_16"), 1, 3, 224, 224),
    "vit_batch_64": lambda: inference(vision("vit_b_16"), 64, 3, 224, 224),
    "mobilenet_batch_4": lambda: inference(vision("mobilenet_v3_large"), 4, 3, 224, 224),
    "convnext_batch_32": lambda: inference(vision("convnext_tiny"), 32, 3, 224, 224),
    "encoder_training": lambda: training(encoder(1024, 6), 16, 512, 1024),
    "gru": lambda: inference(nn.GRU(256, 256, 1), 200, 8, 256, dtype=torch.float16),
    "softmax": lambda: apply(lambda x: x.softmax(-1), 1 << 16, 4096),
    "top_k": lambda: apply(lambda x: x.topk(64), 4096, 32768),
    "embedding_bag": gather,
    "wide_then_narrow": wide_then_narrow,
    "mlp_graph": lambda: graphed(inference(mlp(1024), 16, 1024)),
    "mobilenet_graph": lambda: graphed(inference(vision("mobilenet_v3_large"), 1, 3, 224, 224)),
    "convnext_graph": lambda: graphed(inference(vision("convnext_tiny"), 1, 3, 224, 224)),
    "encoder_graph": lambda: graphed(inference(encoder(512, 6), 1, 32, 512)),
    "encoder_with_host": lambda: graphed(inference(encoder(1024, 6), 4, 128, 1024), 0.002),
    "matmul_with_host": lambda: graphed(matmul(2048, BF16), 0.003),
}

# Loads whose verdict is known.
SMS = torch.cuda.get_device_properties(0).multi_processor_count
VERDICTS = [
    ("1 block", lambda: spin(1), "narrow"),
    ("a fifth of the SMs", lambda: spin(SMS // 5), "narrow"),
    ("all SMs, a fifth of the time", lambda: spin(SMS, duty=0.2), "starved"),
    ("bf16 matmul", TUNING["bf16_matmul"], "compute-bound"),
    ("fp32 matmul", TUNING["fp32_matmul"], "compute-bound"),
    ("fp64 matmul", lambda: matmul(4096, torch.float64), "compute-bound"),
    ("vector add", vector_add, "memory-bound"),
    ("host-to-device copies", host_to_device, "transfer-bound"),
    ("tiny kernels", tiny_kernels, "starved"),
    ("MLP, batch 1", TUNING["mlp_batch_1"], "starved"),
    ("MLP, batch 4096", TUNING["mlp_batch_4096"], "compute-bound"),
    ("training, slow loader", TUNING["slow_loader"], "starved"),
]


def run_until(step, is_done):
    """Steps per second. Each step is waited for, as a request or a training step is."""
    steps, start = 0, time.perf_counter()
    while not steps or not is_done():
        step()
        torch.cuda.synchronize()
        steps += 1
    return steps / (time.perf_counter() - start)


def run_for(step, seconds):
    end = time.perf_counter() + seconds
    return run_until(step, lambda: time.perf_counter() > end)


if __name__ == "__main__":
    rate = run_for(TUNING[sys.argv[1]](), float(sys.argv[2]))
    print(f"{rate:.0f} steps/s")
