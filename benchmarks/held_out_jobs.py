"""Jobs that played no part in the slowdown model. Weights are random.

Each builder returns a function that starts one step. Once these have helped to choose a constant,
they are tuning jobs, and others must take their place.
"""

import time

import torch
from gpu_jobs import graphed, inference, rand, training, vision
from library_jobs import called, fine_tuning, from_transformers, generation, images, tokens


def small_qwen():
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 12}
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2}
    return from_transformers("qwen2", vocab_size=32000, **sizes, **heads)


def fed(step, *shape, host_s=0.0):
    """`step` after `host_s` of preparing a batch of bytes, and its copy to the GPU."""
    batch = torch.zeros(*shape, dtype=torch.uint8, device="cpu")

    def fed_step():
        time.sleep(host_s)
        batch.to("cuda")
        step()

    return fed_step


def mobile_segmentation():
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    with torch.device("cuda"):
        return inference(lraspp_mobilenet_v3_large(weights_backbone=None), 2, 3, 720, 1280)


def k_means():
    points, centres = rand(50_000, 64, dtype=torch.float32), rand(128, 64, dtype=torch.float32)

    def step():
        nearest = torch.cdist(points, centres).argmin(1)
        return torch.zeros_like(centres).index_add_(0, nearest, points).norm().item()

    return step


def vector_search():
    index, query = rand(500_000, 256), rand(1, 256)

    def step():
        time.sleep(0.001)
        return (query @ index.T).topk(10).indices.tolist()

    return step


def spectrogram():
    sound, bands = rand(4, 160_000, dtype=torch.float32), rand(80, 257, dtype=torch.float32)
    window = torch.hann_window(512, device="cuda")
    return lambda: (bands @ sound.stft(512, 160, window=window, return_complex=True).abs()).log()


def jax_gravity():
    import jax

    def move(_, state):
        place, speed = state
        apart = place[None] - place[:, None]
        pull = (apart * ((apart**2).sum(-1, keepdims=True) + 0.01) ** -1.5).sum(1)
        return place + 0.01 * speed, speed + 0.01 * pull

    bodies = jax.random.normal(jax.random.key(0), (512, 3))
    advance = jax.jit(lambda place: jax.lax.fori_loop(0, 50, move, (place, 0 * place))[0])
    return lambda: advance(bodies).block_until_ready()


HELD_OUT = {
    "roberta_batch_4": lambda: called(from_transformers("roberta"), input_ids=tokens(4, 256)),
    "albert_batch_16": lambda: called(
        from_transformers(
            "albert", hidden_size=768, intermediate_size=3072, num_attention_heads=12
        ),
        input_ids=tokens(16, 256),
    ),
    "qwen_generation": lambda: generation(small_qwen(), 1, 2),
    "opt_generation": lambda: generation(from_transformers("opt"), 64),
    "wav2vec": lambda: called(from_transformers("wav2vec2"), input_values=rand(1, 80_000)),
    "clip_batch_16": lambda: called(
        from_transformers("clip_vision_model"), pixel_values=rand(16, 3, 224, 224)
    ),
    "gpt2_fine_tuning": lambda: fine_tuning(from_transformers("gpt2"), 4, 512),
    "mobilenet_training": lambda: fed(
        training(vision("mobilenet_v2"), 32, 3, 128, 128), 32, 3, 128, 128
    ),
    "resnet34_with_requests": lambda: fed(images("resnet34", 4), 4, 3, 224, 224, host_s=0.003),
    "maxvit_batch_2": lambda: images("maxvit_t", 2),
    "resnext_batch_32": lambda: images("resnext50_32x4d", 32),
    "mobile_segmentation": mobile_segmentation,
    "squeezenet_graph": lambda: graphed(images("squeezenet1_1", 1)),
    "alexnet_graph": lambda: graphed(images("alexnet", 1)),
    "regnet_graph": lambda: graphed(images("regnet_x_400mf", 1)),
    "mnasnet_with_host": lambda: graphed(images("mnasnet1_0", 2), 0.002),
    "k_means": k_means,
    "vector_search": vector_search,
    "spectrogram": spectrogram,
    "jax_gravity": jax_gravity,
}
