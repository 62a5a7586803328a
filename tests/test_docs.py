"""The manual's examples run, its flags exist, and its links lead somewhere."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.commands import every_command

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SESSIONS = [
    pytest.param(page, block, id=page.stem)
    for page in PAGES
    for block in re.findall(r"(?s)```console\n(\$ gpuyard --sim .*?)```", page.read_text())
]


@pytest.mark.parametrize(("page", "block"), SESSIONS)
def test_a_simulated_session_prints_what_the_page_shows(page, block, tmp_path):
    for workloads in re.findall(r"(?s)```yaml\n(version: v1\nworkloads:.*?)```", page.read_text()):
        (tmp_path / "workloads.yaml").write_text(workloads)
    lines = block.splitlines()
    script = "\n".join(line[2:] for line in lines if line.startswith("$ "))
    ran = subprocess.run(
        ["bash", "-ec", f"exec 2>&1\n{script}"],
        cwd=tmp_path,
        env=os.environ | {"COLUMNS": "100"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout
    assert {line for line in lines if not line.startswith("$ ")} <= set(ran.stdout.splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_flag_shown_exists(page):
    commands = every_command()
    for line in re.findall(r"(?m)(?:^|[` ])gpuyard +([a-z-][^`\n#|]*)", page.read_text()):
        words = re.sub(r"'[^']*'|--sim \S+| -- .*", "", line).split()
        path = next(tuple(words[:n]) for n in (3, 2, 1, 0) if tuple(words[:n]) in commands)
        known = {option for parameter in commands[path].params for option in parameter.opts}
        shown = {word.partition("=")[0] for word in words if re.match(r"--?[a-zA-Z]", word)}
        assert shown <= known | {"--help"}, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]+))?\)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / file if file else page).read_text())
        anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"
