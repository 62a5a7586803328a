from tests.partition.nodes import config, described  # noqa: F401
