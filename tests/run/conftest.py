import os

import pytest

from tests.run.stand_in import build_driver


@pytest.fixture(scope="session")
def driver_folder(need, tmp_path_factory):
    build_driver(need("cc"), folder := tmp_path_factory.mktemp("driver"))
    return folder


@pytest.fixture
def stand_in(driver_folder, monkeypatch):
    """Jobs find the stand-in as their libcuda."""
    paths = [str(driver_folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    monkeypatch.setenv("LD_LIBRARY_PATH", ":".join(paths))
