"""Who listens on this machine's TCP ports."""

import struct
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

_LISTENING = "0A"


class Listener(NamedTuple):
    """A socket, which is known by its `inode`."""

    port: int
    address: IPv4Address | IPv6Address
    inode: int

    def overlaps(self, address: str) -> bool:
        """Whether it would keep another server from its port at `address`."""
        other = ip_address(address)
        return self.address.is_unspecified or other.is_unspecified or self.address == other


def listeners() -> list[Listener]:
    """psutil would look into every process for them."""
    found = []
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError), open(f"/proc/net/{table}") as rows:
            found += [_listener(row) for row in map(str.split, rows) if row[3] == _LISTENING]
    return found


def _listener(row: list[str]) -> Listener:
    """An address is given as 32-bit words in the machine's byte order."""
    words, port = row[1].split(":")
    packed = (struct.pack("=I", int(words[at : at + 8], 16)) for at in range(0, len(words), 8))
    address = ip_address(b"".join(packed))
    return Listener(int(port, 16), getattr(address, "ipv4_mapped", None) or address, int(row[9]))
