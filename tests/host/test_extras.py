import json
import shlex
import sys

import pytest

from gpuyard.host.extras import install_command

PIP = [sys.executable, "-m", "pip", "install"]


@pytest.fixture
def advice(tmp_path, monkeypatch):
    """The words of the command, for an installation with this text as its direct_url.json."""
    info = tmp_path / "site" / "gpuyard-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: gpuyard\nVersion: 1\n")
    monkeypatch.syspath_prepend(info.parent)

    def words(record):
        if record is not None:
            (info / "direct_url.json").write_text(record)
        return shlex.split(install_command("kube"))

    return words


@pytest.mark.parametrize(
    ("how", "flags"),
    [({"dir_info": {}}, []), ({"dir_info": {"editable": True}}, ["-e"]), ({"vcs_info": {}}, [])],
)
def test_the_clone_that_was_installed_is_named(advice, tmp_path, how, flags):
    clone = tmp_path / "ann's clone"
    clone.mkdir()
    (clone / "pyproject.toml").touch()
    assert advice(json.dumps({"url": clone.as_uri()} | how)) == [*PIP, *flags, f"{clone}[kube]"]


@pytest.mark.parametrize(
    "record",
    [
        None,
        "not JSON",
        "{}",
        '{"url": "file:///removed/since", "dir_info": {"editable": true}}',
        '{"url": "https://ann:secret@git.example/gpuyard", "vcs_info": {}}',
    ],
)
def test_without_a_clone_there_is_a_placeholder(advice, record):
    assert advice(record) == [*PIP, "/path/to/clone/of/gpuyard[kube]"]
