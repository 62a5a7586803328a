"""One entry of a workloads file: its size, and how its replicas start."""

from msgspec import Struct

from gpuyard.model.caps import SmShare
from gpuyard.model.demand import Demand
from gpuyard.model.service import LOOPBACK, Endpoint, Restart


class Volume(Struct, frozen=True):
    """A path, or a volume's name, at `target` in a container. `options` are such as `ro`."""

    source: str
    target: str
    options: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ":".join(filter(None, (self.source, self.target, ",".join(self.options))))

    @property
    def is_path(self) -> bool:
        """As in Compose, a bare word names a volume."""
        return "/" in self.source or self.source.startswith((".", "~"))


class Workload(Struct, frozen=True, kw_only=True):
    """`replicas` like jobs. With `gpus`, each takes so many whole GPUs of `memory_bytes` or more.

    `demand` is what its `recording` shows, once that has been read. A plan leaves out the replicas
    that are `postponed`.
    """

    name: str
    replicas: int = 1
    memory_bytes: int | None = None
    profile: str | None = None
    recording: str | None = None
    max_slowdown: float = 1.2
    gpus: int | None = None
    demand: Demand | None = None
    sms: SmShare | None = None
    command: tuple[str, ...] = ()
    image: str | None = None
    env: dict[str, str] = {}
    env_files: tuple[str, ...] = ()
    volumes: tuple[Volume, ...] = ()
    container_args: tuple[str, ...] = ()
    port: int | None = None
    listen: str = LOOPBACK
    ready: str | None = None
    restart: Restart | None = None
    park_after_s: float | None = None
    lends: bool = False
    background: bool = False
    postponed: frozenset[int] = frozenset()

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def numbers(self) -> list[int]:
        """Those of the replicas to plan for."""
        return [number for number in range(self.replicas) if number not in self.postponed]

    @property
    def least_bytes(self) -> int:
        """The memory that is given for it, or that its recording shows."""
        return self.memory_bytes or (self.demand.memory_bytes if self.demand else 0)

    @property
    def parks(self) -> bool:
        """Whether it is parked when idle, and so can share its room."""
        return self.park_after_s not in (None, float("inf"))

    def port_of(self, replica: int) -> int | None:
        """The first replica has `port`, and the others count up."""
        return self.port and self.port + replica

    def endpoint(self, replica: int, published: bool) -> Endpoint | None:
        """Where it shows that it is ready."""
        port = self.port_of(replica)
        return Endpoint(port, self.ready, self.listen, published) if port else None

    def published(self, replica: int) -> str | None:
        """Its container's port as Docker, Podman and Compose take it."""
        port = self.port_of(replica)
        address = f"[{self.listen}]" if ":" in self.listen else self.listen
        return f"{address}:{port}:{port}" if port else None

    def uses(self, placeholder: str) -> bool:
        """Whether such as `{port}` stands in anything that it is started with."""
        texts = (*self.command, *self.env.values(), *self.container_args, *map(str, self.volumes))
        return any(placeholder in text for text in texts)
