"""Jobs that played no part in the slowdown model. Weights are random.

Each builder returns a function that starts one step. Once these have helped to choose a constant,
they are tuning jobs, and others must take their place.
"""

import torch
from gpu_jobs import encoder, graphed, inference, mlp, rand, training, vision
from library_jobs import called, fed, fine_tuning, from_transformers, generation, images, tokens
from torch import nn


def small_neox():
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8}
    return from_transformers("gpt_neox", num_attention_heads=16, **sizes)


def summariser():
    sizes = {"encoder_layers": 4, "decoder_layers": 4, "vocab_size": 8000}
    model = from_transformers("bart", **sizes)
    return called(model, input_ids=tokens(2, 512), decoder_input_ids=tokens(2, 64))


def upscaler():
    body = [layer for _ in range(6) for layer in (nn.Conv2d(32, 32, 3, padding=1), nn.ReLU())]
    model = nn.Sequential(nn.Conv2d(3, 32, 3), *body, nn.Conv2d(32, 12, 3), nn.PixelShuffle(2))
    return inference(model, 1, 3, 180, 320)


def option_pricing():
    def step():
        paths = rand(20_000, 64, dtype=torch.float32).mul(0.02).cumsum(1).exp()
        return (paths.mean(1) - 1).relu().mean().item()

    return step


def game_of_life():
    board = (rand(1024, 1024) > 0).to(torch.int8)

    def step():
        for _ in range(5):
            around = sum(board.roll((x, y), (0, 1)) for x in (-1, 0, 1) for y in (-1, 0, 1))
            board.copy_((around == 3) | (around == 4) & (board == 1))

    return step


def jax_recurrent():
    import jax
    import jax.numpy as jnp

    weight, inputs = jnp.eye(512), jnp.ones((64, 16, 512))

    def cell(state, x):
        return jnp.tanh(state @ weight + x), None

    run = jax.jit(lambda state: jax.lax.scan(cell, state, inputs)[0])
    return lambda: run(inputs[0]).block_until_ready()


HELD_OUT = {
    "electra_batch_8": lambda: called(from_transformers("electra"), input_ids=tokens(8, 128)),
    "mpnet_batch_64": lambda: called(from_transformers("mpnet"), input_ids=tokens(64, 64)),
    "neox_generation": lambda: generation(small_neox(), 4),
    "neox_prefill": lambda: called(small_neox(), input_ids=tokens(1, 1024)),
    "bart_summary": summariser,
    "dinov2_batch_4": lambda: called(
        from_transformers("dinov2"), pixel_values=rand(4, 3, 224, 224)
    ),
    "distilbert_fine_tuning": lambda: fine_tuning(from_transformers("distilbert"), 32, 128),
    "resnet18_training": lambda: fed(training(vision("resnet18"), 128, 3, 32, 32), 128, 3, 32, 32),
    "tabular_training": lambda: training(mlp(512, 4), 1024, 512),
    "resnet101_batch_8": lambda: images("resnet101", 8),
    "efficientnet_v2_batch_16": lambda: images("efficientnet_v2_s", 16),
    "vit_with_requests": lambda: fed(images("vit_b_32", 8), 8, 3, 224, 224, host_s=0.004),
    "mobilenet_small_graph": lambda: graphed(images("mobilenet_v3_small", 1)),
    "resnet34_graph": lambda: graphed(images("resnet34", 1)),
    "small_encoder_graph": lambda: graphed(inference(encoder(256, 4), 2, 64, 256)),
    "ranker_with_host": lambda: graphed(inference(mlp(2048, 4), 128, 2048), 0.001),
    "upscaler": upscaler,
    "option_pricing": option_pricing,
    "game_of_life": game_of_life,
    "jax_recurrent": jax_recurrent,
}
