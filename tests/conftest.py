"""Every test gets throw-away state, and the gate closed on real hardware."""

import functools
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from gpuyard.cli.main import main
from gpuyard.model.errors import GpuyardError
from gpuyard.run.preload import built_library

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

_TOOLS = Path(__file__).parents[1] / ".tools" / "bin"  # where .ci/neighbours puts conda packages
os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:{_TOOLS}"

# Under nohup or `&` these are ignored, and gpuyard would inherit that. It inherits no handler.
for _number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(_number) is signal.SIG_IGN:
        signal.signal(_number, lambda *_: None)


@pytest.fixture(scope="session")
def _built_cache(tmp_path_factory):
    """A cache with the preloaded library, which takes seconds to build."""
    cache = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch, suppress(GpuyardError):
        patch.setenv("XDG_CACHE_HOME", str(cache))
        built_library()
    return cache


@pytest.fixture
def no_library(tmp_path, monkeypatch):
    """The preloaded library has not been built yet."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch, _built_cache):
    cache = shutil.copytree(_built_cache, tmp_path.with_name(f"{tmp_path.name}-cache"))
    monkeypatch.setenv("GPUYARD_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    monkeypatch.setenv("GPUYARD_READ_ONLY", "1")
    monkeypatch.setenv("COLUMNS", "80")
    for name in ("GPUYARD_SIM", "CUDA_VISIBLE_DEVICES", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)


class Gpuyard:
    """The command on one simulated node (or on none, for `sim=None`)."""

    def __init__(self, sim):
        self.sim = sim and str(sim)
        self._flags = ["--sim", self.sim] if sim else []

    def __call__(self, *args, code=0, stdin=None):
        """Run in this process and check the exit code. The result has `stdout` and `stderr`."""
        result = CliRunner().invoke(
            main, [*self._flags, *map(str, args)], input=stdin, catch_exceptions=False
        )
        assert code in (None, result.exit_code), result.output
        return result

    def json(self, *args, code=0):
        return json.loads(self(*args, "--json", code=code).stdout)

    def argv(self, *args):
        """For a process of its own."""
        return [sys.executable, "-m", "gpuyard", *self._flags, *map(str, args)]

    def spawn(self, *args, **options):
        """Run as a process of its own, to its end."""
        return subprocess.run(
            self.argv(*args), capture_output=True, text=True, timeout=120, check=False, **options
        )


@pytest.fixture
def on():
    """`on("dgx-a100")("mig", "list")` runs a command on that simulated node."""
    return Gpuyard


@functools.cache
def _lack_of(program):
    """Debian ships an MPI's compilers with its runner, and their headers apart."""
    if not Path(program).name.startswith("mpicc"):
        return None
    argv = [program, "-E", "-x", "c", "-"]
    done = subprocess.run(argv, input=b"#include <mpi.h>\n", capture_output=True)
    return "lacks mpi.h or a C compiler" if done.returncode else None


@pytest.fixture(scope="session")
def need():
    """`need("mpirun")` gives a neighbour's path, or skips. In CI a missing one fails."""

    def find(program):
        path = shutil.which(program)
        lack = _lack_of(path) if path else "is not installed"
        if lack:
            stop = pytest.fail if os.environ.get("CI") else pytest.skip
            stop(f"{program} {lack}; .ci/neighbours installs it")
        return path

    return find


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = (
            "failed",
            f"only GPU tests may skip in CI: {report.longrepr}",
        )
    return report


@pytest.fixture
def start():
    """Starts a process with pipes, and ends it with the test."""
    started = []

    def popen(argv, **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(argv, text=True, **(pipes | options)))
        return started[-1]

    yield popen
    for process in started:
        process.kill()
        if process.stdin:
            process.stdin.close()
        process.wait()


@pytest.fixture
def terminal():
    """Its keyboard, and the side that a process reads."""
    ends = pty.openpty()
    yield ends
    for end in ends:
        os.close(end)


@pytest.fixture
def policy(tmp_path, monkeypatch):
    """`policy("limits: {gpus: 1}")` puts that in force."""

    def write(text):
        (tmp_path / "policy.yaml").write_text(f"version: v1\n{text}\n")
        monkeypatch.setenv("GPUYARD_POLICY", str(tmp_path / "policy.yaml"))

    return write
