"""A workload's name, in a form for files, units and Kubernetes objects."""

import re
from hashlib import blake2b

_LONGEST = 30  # leaves room for a profile and a number, within Kubernetes' 63


def slug(name: str) -> str:
    """A name that systemd, Compose and Kubernetes take. One that had to change gets a digest."""
    simple = re.sub(r"[^a-z0-9]+", "-", name.lower())[:_LONGEST].strip("-")
    if (
        simple and simple == name and not re.search(r"-[0-9]", name)
    ):  # or `a-1` could be a replica of `a`
        return name
    digest = blake2b(name.encode(errors="surrogatepass"), digest_size=3).hexdigest()
    return f"{simple or 'workload'}-x{digest}"
