"""Users' names and text, in forms that systemd, Compose and Kubernetes read back as they were."""

import re
from hashlib import blake2b

import yaml

_LONGEST = 30  # leaves room for a profile and a number, within Kubernetes' 63


def slug(name: str) -> str:
    """A name that all three formats take. One that had to change gets a digest, to stay unique."""
    simple = re.sub(r"[^a-z0-9]+", "-", name.lower())[:_LONGEST].strip("-")
    if (
        simple and simple == name and not re.search(r"-[0-9]", name)
    ):  # or `a-1` could be a replica of `a`
        return name
    digest = blake2b(name.encode(errors="surrogatepass"), digest_size=3).hexdigest()
    return f"{simple or 'workload'}-x{digest}"


def literal(text: str) -> str:
    """Compose and Kubernetes both expand `$`, unless it is doubled."""
    return text.replace("$", "$$")


def quoted_yaml(*documents: object) -> str:
    """YAML that every reader takes alike: text that one could take for a number is quoted."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1 << 20)


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        is_word = re.fullmatch(r"[A-Za-z][\w./-]+", value, re.ASCII)
        quote = tag.endswith(":str") and not is_word
        return super().represent_scalar(tag, value, '"' if quote else style)

    def ignore_aliases(self, data: object) -> bool:
        return True
