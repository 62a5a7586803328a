"""Language and vision models in plain PyTorch, which starts in a few seconds. Weights are random.

Each job's builder returns a function that does one step and waits for it.
"""

import time

import torch
from torch import nn
from torch.nn import functional

torch.set_default_device("cuda")
torch.set_default_dtype(torch.bfloat16)


class Block(nn.Module):
    """A transformer layer. With a `cache` of keys and values, it decodes one token."""

    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.cache = None

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        if self.cache is not None:
            self.cache[0, :, :, -1:], self.cache[1, :, :, -1:] = k, v
            k, v = self.cache
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.FLASH_ATTENTION):
            mixed = functional.scaled_dot_product_attention(q, k, v)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Residual(nn.Module):
    def __init__(self, channels, wide, stride):
        super().__init__()
        narrow = wide // 4
        self.body = nn.Sequential(
            *(conv(channels, narrow, 1), nn.ReLU(), conv(narrow, narrow, 3, stride), nn.ReLU()),
            conv(narrow, wide, 1),
        )
        self.skip = nn.Identity() if channels == wide else conv(channels, wide, 1, stride)

    def forward(self, x):
        return functional.relu(self.body(x) + self.skip(x))


def conv(channels, out, size, stride=1):
    layer = nn.Conv2d(channels, out, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(out))


def resnet50():
    layers, channels = [conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for wide, count in ((256, 3), (512, 4), (1024, 6), (2048, 3)):
        for position in range(count):
            layers.append(Residual(channels, wide, 2 if position == 0 and wide > 256 else 1))
            channels = wide
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000))


def transformer(width, layers, outputs=32000):
    return nn.Sequential(*(Block(width) for _ in range(layers)), nn.Linear(width, outputs))


def decoder(width, layers, batch, context=512):
    model = transformer(width, layers)
    for block in model[:-1]:
        block.cache = torch.randn(2, batch, width // 64, context, 64)
    return model


def inference(model, *shape, graph=False, host_s=0.0):
    x, model = torch.randn(*shape), model.eval()
    forward = torch.no_grad()(lambda: model(x))
    forward()
    recorded = torch.cuda.CUDAGraph()
    if graph:
        with torch.cuda.graph(recorded):
            forward()

    def step():
        end = time.perf_counter() + host_s
        while time.perf_counter() < end:
            pass
        recorded.replay() if graph else forward()
        torch.cuda.synchronize()

    return step


def training(model, *shape):
    x = torch.randn(*shape)

    def step():
        model(x).float().square().mean().backward()
        with torch.no_grad():
            weights = list(model.parameters())
            torch._foreach_add_(weights, [weight.grad for weight in weights], alpha=-1e-6)
        model.zero_grad()
        torch.cuda.synchronize()

    return step


def decode_small():
    return inference(decoder(768, 12, 1), 1, 1, 768)


def decode_1b_graph():
    return inference(decoder(2048, 18, 8), 8, 1, 2048, graph=True)


def prefill_small_graph():
    return inference(transformer(384, 12, 384), 1, 64, 384, graph=True)


def prefill_1b():
    return inference(transformer(2048, 18), 1, 2048, 2048)


def language_training():
    return training(transformer(768, 12), 8, 1024, 768)


def resnet_training():
    return training(resnet50(), 8, 3, 128, 128)


def resnet_graph():
    return inference(resnet50(), 1, 3, 224, 224, graph=True)


def resnet_served():
    """As it would be deployed: batch norms folded away, channels last, and kernels tuned."""
    model = resnet50().eval()
    for pair in list(model.modules()):
        if isinstance(pair, nn.Sequential) and isinstance(pair[-1], nn.BatchNorm2d):
            pair[0], pair[1] = nn.utils.fuse_conv_bn_eval(*pair), nn.Identity()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        return inference(model.to(memory_format=torch.channels_last), 1, 3, 224, 224, graph=True)


def chat_small():
    """Four tokens from a model of GPT-2's size."""
    token = inference(decoder(768, 12, 1), 1, 1, 768, graph=True)
    return lambda: [token() for _ in range(4)]


def vit_with_preprocessing():
    return inference(transformer(768, 12, 1000), 1, 197, 768, graph=True, host_s=0.004)


def one_block():
    """A kernel of a millisecond, on one SM."""
    return lambda: (torch.cuda._sleep(2_000_000), torch.cuda.synchronize())


def long_matmul():
    a = torch.randn(4096, 4096)
    return lambda: (a @ a, torch.cuda.synchronize())
