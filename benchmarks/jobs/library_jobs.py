"""Tuning jobs of the slowdown model, mostly from transformers and torchvision.

Weights are random. Each builder returns a function that starts one step.
"""

import time

import torch
from gpu_jobs import BF16, encoder, graphed, inference, mlp, rand, training, vision
from torch import nn


def from_transformers(kind, **settings):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **settings)
    with torch.device("cuda"):
        return transformers.AutoModel.from_config(config, dtype=BF16).eval()


def tokens(batch, length):
    return torch.randint(1, 1000, (batch, length), device="cuda")


def called(model, **inputs):
    return torch.no_grad()(lambda: model(**inputs))


def generation(model, batch, count=4):
    prompt, token = tokens(batch, 64), tokens(batch, 1)

    @torch.no_grad()
    def step():
        cache = model(prompt, use_cache=True).past_key_values
        for _ in range(count):
            model(token, past_key_values=cache, use_cache=True)

    return step


def fine_tuning(model, batch, length):
    text, optimizer = tokens(batch, length), torch.optim.AdamW(model.train().parameters(), 1e-6)

    def step():
        optimizer.zero_grad()
        model(text).last_hidden_state.float().square().mean().backward()
        optimizer.step()

    return step


def llama():
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 12}
    return from_transformers("llama", num_key_value_heads=4, **sizes)


def translation():
    return called(from_transformers("t5"), input_ids=tokens(8, 64), decoder_input_ids=tokens(8, 32))


def segmentation():
    from torchvision.models import segmentation

    with torch.device("cuda"):
        return inference(segmentation.deeplabv3_resnet50(weights_backbone=None), 1, 3, 512, 512)


def recommender(batch):
    tables = [rand(200_000, 64) for _ in range(16)]
    rows = torch.randint(200_000, (batch, 8), device="cuda")
    top = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1)).to("cuda", BF16)

    @torch.no_grad()
    def step():
        features = torch.stack([nn.functional.embedding_bag(rows, table) for table in tables], 1)
        return top((features @ features.mT).flatten(1))

    return step


def graph_network(nodes=20_000, edges=100_000):
    x, weight = rand(nodes, 128, dtype=torch.float32), rand(128, 128, dtype=torch.float32) / 128
    sources, targets = torch.randint(nodes, (2, edges), device="cuda")

    def step():
        y = x
        for _ in range(3):
            y = (torch.zeros_like(y).index_add_(0, targets, y[sources]) @ weight).relu()

    return step


def policy_and_simulator():
    """Reinforcement learning: the host steps the environments, and the GPU chooses actions."""
    policy = nn.Sequential(
        *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(5184, 512), nn.ReLU(), nn.Linear(512, 18)),
    ).to("cuda")
    frames = torch.zeros(64, 4, 84, 84, dtype=torch.uint8, device="cpu")

    @torch.no_grad()
    def step():
        time.sleep(0.002)
        policy(frames.to("cuda").float() / 255).argmax(1).tolist()

    return step


def conjugate_gradient(size=2048):
    matrix, b = rand(size, size, dtype=torch.float64), rand(size, dtype=torch.float64)
    matrix = matrix @ matrix.T

    def step():
        x, r, p = torch.zeros_like(b), b, b
        for _ in range(20):
            product, before = matrix @ p, r @ r
            length = before / (p @ product)
            x, r = x + length * p, r - length * product
            p = r + (r @ r) / before * p

    return step


def jax_langevin():
    import jax
    import jax.numpy as jnp

    data = jax.random.normal(jax.random.key(0), (4096, 64))
    force = jax.vmap(jax.grad(lambda w: -jnp.logaddexp(0, data @ w).sum() - w @ w))

    def move(w, key):
        return w + 1e-4 * force(w) + 1e-2 * jax.random.normal(key, w.shape), None

    keys, start = jax.random.split(jax.random.key(1), 50), jnp.zeros((32, 64))
    walk = jax.jit(lambda w: jax.lax.scan(move, w, keys)[0])
    return lambda: walk(start).block_until_ready()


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


def images(name, batch, size=224):
    return inference(vision(name), batch, 3, size, size)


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


FROM_LIBRARIES = {
    "bert_batch_1": lambda: called(from_transformers("bert"), input_ids=tokens(1, 128)),
    "distilbert_batch_32": lambda: called(
        from_transformers("distilbert"), input_ids=tokens(32, 128)
    ),
    "gpt2_generation": lambda: generation(from_transformers("gpt2"), 1),
    "llama_generation": lambda: generation(llama(), 8),
    "t5_translation": translation,
    "whisper_encoder": lambda: called(
        from_transformers("whisper").encoder, input_features=rand(1, 80, 3000)
    ),
    "bert_fine_tuning": lambda: fine_tuning(from_transformers("bert"), 16, 128),
    "swin_batch_8": lambda: images("swin_t", 8),
    "densenet_batch_2": lambda: images("densenet121", 2),
    "vgg_batch_16": lambda: images("vgg16", 16),
    "efficientnet_graph": lambda: graphed(images("efficientnet_b0", 1)),
    "shufflenet_graph": lambda: graphed(images("shufflenet_v2_x1_0", 1)),
    "resnet18_with_host": lambda: graphed(images("resnet18", 4), 0.003),
    "regnet_training": lambda: training(vision("regnet_y_400mf"), 32, 3, 160, 160),
    "segmentation": segmentation,
    "recommender_graph": lambda: graphed(recommender(256)),
    "graph_network": graph_network,
    "policy_and_simulator": policy_and_simulator,
    "conjugate_gradient": conjugate_gradient,
    "jax_langevin": jax_langevin,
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
