"""Jobs that played no part in the slowdown model. Weights are random.

Each builder returns a function that starts one step. Once these have helped to choose a constant,
they are tuning jobs, and others must take their place.
"""

import torch
from gpu_jobs import encoder, graphed, inference, mlp, rand, training, vision
from library_jobs import called, fed, fine_tuning, from_transformers, generation, images, tokens
from torch import nn


def small_decoder(kind):
    sizes = {"hidden_size": 1280, "intermediate_size": 3456, "num_hidden_layers": 8}
    heads = {"num_attention_heads": 20, "num_key_value_heads": 4}
    return from_transformers(kind, vocab_size=16000, **sizes, **heads)


def document_translation():
    sizes = {"encoder_layers": 3, "decoder_layers": 3, "vocab_size": 8000}
    model = from_transformers("pegasus", **sizes)
    return called(model, input_ids=tokens(4, 256), decoder_input_ids=tokens(4, 128))


def image_generator():
    widths = (256, 128, 64, 32)
    stages = [(nn.ConvTranspose2d(width, width // 2, 4, 2, 1), nn.ReLU()) for width in widths]
    return inference(nn.Sequential(*(layer for stage in stages for layer in stage)), 16, 256, 8, 8)


def label_propagation(nodes=50_000, edges=200_000):
    sources, targets = torch.randint(nodes, (2, edges), device="cuda")

    def step():
        labels = torch.arange(nodes, device="cuda")
        for _ in range(8):
            labels = labels.scatter_reduce(0, targets, labels[sources], "amin")
        return labels.unique().numel()

    return step


def spectral_solver():
    field, damping = rand(512, 512, dtype=torch.float32), rand(512, 257, dtype=torch.float32)

    def step():
        u = field
        for _ in range(10):
            u = torch.fft.irfft2(torch.fft.rfft2(u.tanh()) * damping)

    return step


def jax_transport():
    import jax
    import jax.numpy as jnp

    kernel = jnp.exp(-jax.random.uniform(jax.random.key(0), (1024, 1024)))

    def balance(_, scale):
        return 1 / (kernel @ (1 / (scale @ kernel)))

    solve, start = jax.jit(lambda scale: jax.lax.fori_loop(0, 40, balance, scale)), jnp.ones(1024)
    return lambda: solve(start).block_until_ready()


HELD_OUT = {
    "mobilebert_batch_8": lambda: called(from_transformers("mobilebert"), input_ids=tokens(8, 128)),
    "ernie_batch_24": lambda: called(from_transformers("ernie"), input_ids=tokens(24, 128)),
    "mistral_generation": lambda: generation(small_decoder("mistral"), 2),
    "olmo_prefill": lambda: called(small_decoder("olmo"), input_ids=tokens(2, 768)),
    "pegasus_translation": document_translation,
    "deit_batch_8": lambda: called(from_transformers("deit"), pixel_values=rand(8, 3, 224, 224)),
    "electra_fine_tuning": lambda: fine_tuning(from_transformers("electra"), 64, 128),
    "shufflenet_training": lambda: fed(
        training(vision("shufflenet_v2_x0_5"), 64, 3, 96, 96), 64, 3, 96, 96
    ),
    "sequence_training": lambda: training(encoder(256, 3), 32, 100, 256),
    "wide_resnet_batch_4": lambda: images("wide_resnet50_2", 4),
    "regnet_batch_16": lambda: images("regnet_y_1_6gf", 16),
    "convnext_with_requests": lambda: fed(
        images("convnext_small", 2), 2, 3, 224, 224, host_s=0.005
    ),
    "mnasnet_small_graph": lambda: graphed(images("mnasnet0_5", 1)),
    "vgg_graph": lambda: graphed(images("vgg11", 1)),
    "vit_graph": lambda: graphed(images("vit_b_32", 1)),
    "classifier_with_host": lambda: graphed(inference(mlp(3072, 3), 64, 3072), 0.0005),
    "image_generator": image_generator,
    "label_propagation": label_propagation,
    "spectral_solver": spectral_solver,
    "jax_transport": jax_transport,
}
