"""What a measured job needs: where observing meets packing and launching."""

from msgspec import Struct


class Demand(Struct, frozen=True, kw_only=True):
    """`profiles` are the slices of `gpu_name` that serve the job, smallest first.

    With none it needs a whole GPU, or `gpus` of them. `busy` is the share of its time in which
    it had work on the GPU.
    """

    gpu_name: str | None
    gpus: int
    memory_bytes: int
    profiles: tuple[str, ...]
    busy: float
    sm_active: float
