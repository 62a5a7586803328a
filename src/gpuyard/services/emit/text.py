"""Users' text, in forms that Compose and Kubernetes read back as it was."""

import re

import yaml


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
