"""The benchmarks run from a copy of their folder: without the tests, and without git."""

import ast

import pytest

from benchmarks.jobs import JOBS

BENCHMARKS = JOBS.parent


def first_words(path):
    """The packages that a file imports, and what each of its strings begins with."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (node.module or "").partition(".")[0]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from node.value.replace("/", " ").lstrip(". ").split()[:1]


@pytest.mark.parametrize("path", sorted(BENCHMARKS.rglob("*.py")), ids=lambda path: path.name)
def test_a_benchmark_needs_neither_the_tests_nor_git(path):
    assert not {"tests", "git"} & set(first_words(path))
