"""What a workload says of running as a service."""

from typing import Literal, NamedTuple

Restart = Literal["on-failure", "always", "no"]
LOOPBACK = "127.0.0.1"


class Endpoint(NamedTuple):
    """A replica is ready once its `port` accepts, or once `path` answers there.

    A container's engine has `published` the port at `address`. Any other server chooses its own.
    """

    port: int
    path: str | None = None
    address: str = LOOPBACK
    published: bool = False

    def __str__(self) -> str:
        return f"{self.path} on port {self.port}" if self.path else f"port {self.port}"
