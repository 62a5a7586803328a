"""Ten ordinary jobs with random weights.

    python benchmarks/jobs/ordinary_jobs.py decode_1b_graph [SECONDS]

A job prints its own rate four times a second. Each imports only its own framework.
"""

import sys
import time


def torch_job(name):
    def build():
        import torch_models

        return getattr(torch_models, name)()

    return build


def jax_training(width=2048, updates=1):
    import jax
    import jax.numpy as jnp

    weights, x = [jnp.full((width, width), 1e-4) for _ in range(6)], jnp.ones((256, width))

    def loss(weights):
        y = x
        for weight in weights:
            y = jnp.tanh(y @ weight)
        return jnp.mean(y**2)

    update = jax.jit(lambda w: jax.tree.map(lambda a, g: a - 1e-3 * g, w, jax.grad(loss)(w)))

    def step():
        for _ in range(updates):
            weights[:] = update(weights)
        jax.block_until_ready(weights)

    return step


def jax_heat():
    import jax
    import jax.numpy as jnp

    def diffuse(_, u):
        return u + 0.1 * (sum(jnp.roll(u, by, axis) for by in (1, -1) for axis in (0, 1)) - 4 * u)

    advance, grid = jax.jit(lambda u: jax.lax.fori_loop(0, 100, diffuse, u)), jnp.eye(256)
    return lambda: advance(grid).block_until_ready()


ORDINARY = {
    **{
        name: torch_job(name)
        for name in (
            "decode_small",
            "decode_1b_graph",
            "prefill_small_graph",
            "prefill_1b",
            "language_training",
            "resnet_training",
            "resnet_graph",
            "vit_with_preprocessing",
        )
    },
    "jax_training": jax_training,
    "jax_heat": jax_heat,
}
# XLA tunes it to other kernels on fewer SMs, so the GPU's counters do not follow its rate.
MISLEADING = {"jax_small_training": lambda: jax_training(1024, updates=10)}


def rate_over(step, seconds):
    """Steps a second. A step returns when its work is done."""
    start, steps = time.perf_counter(), 0
    while not steps or time.perf_counter() - start < seconds:
        step()
        steps += 1
    return steps / (time.perf_counter() - start)


if __name__ == "__main__":
    step = (ORDINARY | MISLEADING)[sys.argv[1]]()
    step(), step()
    end = time.monotonic() + float((*sys.argv, "inf")[2])
    while time.monotonic() < end:
        print(f"{rate_over(step, 0.25):.3f} steps/s", flush=True)
