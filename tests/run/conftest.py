import os
import signal
from contextlib import suppress

import pytest

from tests.jobs import holders
from tests.run.stand_in import NOTEBOOK, Notebook, build_driver
from tests.servers import until


@pytest.fixture(scope="session")
def driver_folder(need, tmp_path_factory):
    build_driver(need("cc"), folder := tmp_path_factory.mktemp("driver"))
    return folder


@pytest.fixture
def stand_in(driver_folder, monkeypatch):
    """Jobs find the stand-in as their libcuda."""
    paths = [str(driver_folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    monkeypatch.setenv("LD_LIBRARY_PATH", ":".join(paths))


@pytest.fixture
def yard(on):
    yield (yard := on("h200"))
    for pid in filter(None, (holder.pid for holder in holders(yard))):  # an ending one has none
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    until(lambda: not holders(yard))


@pytest.fixture
def notebook(yard, start, stand_in):
    def begin(*flags, ready=True, **options):
        book = Notebook(start(yard.argv("run", *flags, "--", *NOTEBOOK), **options))
        if ready:
            book.pid = book("begin()")
            assert book("allocate(8), step()") == (0, 1)
        return book

    return begin
