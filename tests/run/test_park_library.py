"""The preloaded library's part in parking and in a job's cap, with the test as its keeper."""

import os
import select
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

from gpuyard.model.units import MIB
from gpuyard.run import preload
from gpuyard.run.job_folder import JOB_FOLDER, PARKS, JobFolder, new_job_folder
from gpuyard.run.lending.page import Page
from gpuyard.run.parking.agents import Agents
from gpuyard.run.parking.protocol import OBSTACLES, OUT_OF_MEMORY, WORKS, Verb
from gpuyard.run.soft.variables import CAP, MEMORY_LIMIT
from tests.run.stand_in import HERE, NOTEBOOK, Notebook

SOURCES = Path(preload.__file__).with_name("library")
pytestmark = pytest.mark.usefixtures("stand_in")


class Keeper:
    def __init__(self, path, listener):
        self.agents = Agents(listener)
        self.env = os.environ | {JOB_FOLDER: str(path), PARKS: "1"}
        self.env["LD_PRELOAD"] = str(preload.built_library())

    @property
    def report(self):
        (report,) = self.agents.reports.values()
        return report

    def listen(self, limit_s):
        ready = select.select(self.agents.sockets, [], [], limit_s)[0]
        self.agents.read([one.fileno() for one in ready])

    def until(self, is_so):
        deadline = time.monotonic() + 60
        while not (self.agents.reports and is_so()):
            assert time.monotonic() < deadline
            self.listen(0.05)

    def order(self, verb):
        self.agents.order(verb)
        self.until(lambda: not self.agents.are_at_it)
        return next(iter(self.agents.failures), 0)

    def park(self):
        self.listen(0.3)
        self.listen(0.3)
        self.until(lambda: not self.report.busy)
        return self.order(Verb.PARK_IF_IDLE)


@pytest.fixture
def keeper():
    with closing(folder := JobFolder(path := new_job_folder())):
        yield Keeper(path, folder.listener)
    folder.remove()


@pytest.fixture
def notebook(keeper, start):
    def begin(**env):
        book = Notebook(start(NOTEBOOK, env=keeper.env | env))
        book.begin("begin()")
        if env.get(PARKS) != "":
            keeper.until(lambda: keeper.report.waits)
            keeper.order(Verb.WAKE)
        book.result()
        return book

    return begin


@pytest.fixture
def sanitized(need, driver_folder, tmp_path):
    """The library is linked into the job after the sanitizer, whose start needs dlsym unchecked."""

    def build(source, sanitizer):
        cc = need("cc")
        flags = ("-g", "-O2", "-Wall", "-Werror", "-Wno-missing-field-initializers")
        subprocess.run([cc, *flags, "-fPIC", "-c", SOURCES / "lookup.c"], cwd=tmp_path, check=True)
        checked = [path for path in SOURCES.glob("*.c") if path.name != "lookup.c"]
        flags += (f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all")
        library = ("-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-Bsymbolic", "-o", "libpark.so")
        subprocess.run([cc, *flags, *library, *checked, "lookup.o"], cwd=tmp_path, check=True)
        links = (tmp_path / "libpark.so", "-Wl,--no-as-needed", driver_folder / "libcuda.so.1")
        job = (HERE / source, f"-I{SOURCES}", "-o", tmp_path / "job")
        subprocess.run([cc, *flags, *job, *links], check=True)
        # GCC's sanitizers cannot cope with all of a new kernel's address randomisation.
        return ["setarch", "--addr-no-randomize", tmp_path / "job"]

    return build


def test_threads_may_make_a_call_for_the_first_time_together(sanitized):
    job = sanitized("first_calls_job.c", "thread")
    env = os.environ | {"TSAN_OPTIONS": "atexit_sleep_ms=0"}
    for _ in range(30):
        done = subprocess.run(job, env=env, capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr


@pytest.mark.parametrize("role", [None, Verb.LEND, Verb.BORROW])
@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_threads_forks_and_captures_survive_parkings_at_any_moment(
    keeper, start, sanitized, request, sanitizer, role
):
    job = sanitized("busy_job.c", sanitizer)
    env = keeper.env | {"LD_PRELOAD": "", "GPUYARD_MEMORY_BYTES": str(1024 * MIB)}
    if role:
        request.addfinalizer((page := Page()).close)
        page.show(0, borrowers=1)
        keeper.agents.show_pages(role, [page.to_write if role == Verb.LEND else page.to_read])
    process = start(job, env=env)
    keeper.until(lambda: keeper.report.waits)
    results = []
    while results.count(0) < 40:
        assert keeper.order(Verb.WAKE) == 0
        keeper.listen(0.001 * (len(results) % 20))
        results.append(keeper.order(Verb.PARK))
        assert results[-1] in (0, WORKS) and len(results) < 2000
    keeper.order(Verb.WAKE)
    out, said = process.communicate(timeout=60)
    assert (process.returncode, said) == (0, ""), said
    assert out == "0 0 0\n"  # nothing is left on either side, and no kernel ran in host memory
    assert role != Verb.LEND or page.worked_s() > 0


def test_parking_frees_the_device_and_waking_brings_the_same_data_back(keeper, notebook):
    book = notebook()
    assert book("allocate(8), create(4), allocate(0.5), step()") == (0, 0, 0, 1)
    assert keeper.park() == 0
    assert book("where()") == (0, 12)
    assert keeper.report[-4:-1] == (12 * MIB, 0, MIB // 2)
    book.begin("step()")
    keeper.until(lambda: keeper.report.waits)
    assert keeper.order(Verb.WAKE) == 0
    assert (book.result(), book("where()")) == (2, (12, 12))
    keeper.order(Verb.UNPIN)
    assert book("where(), cuda.stand_in_kernels_on_host()") == ((12, 0), 0)


def test_a_parked_address_stays_valid_for_a_call_that_the_library_misses(keeper, notebook):
    book = notebook()
    book("allocate(8), step()")
    assert keeper.park() == 0
    assert book("c_uint.from_address(blocks[0].value).value") == 1


def test_work_in_flight_is_not_idleness(keeper, notebook):
    book = notebook()
    book("allocate(8), launch(delay_s=2)")
    began = time.monotonic()
    keeper.listen(0.3)
    assert keeper.order(Verb.PARK_IF_IDLE) == WORKS
    keeper.until(lambda: not keeper.report.busy)
    assert time.monotonic() - began > 1.5


def test_an_open_capture_is_neither_idle_nor_broken(keeper, notebook):
    book = notebook()
    book("allocate(8), allocate(4), cuda.cuStreamBeginCapture_v2(None, 0)")
    assert book("cuda.cuMemFree_v2(blocks[1])") == 0
    time.sleep(0.5)
    keeper.listen(0)
    assert keeper.report.busy
    assert book("cuda.cuStreamEndCapture(None, None)") == 0
    assert keeper.park() == 0
    assert book("where()") == (0, 8)


def test_too_little_memory_on_waking_loses_nothing(keeper, notebook, tmp_path):
    book = notebook(STAND_IN_FULL=str(full := tmp_path / "full"))
    book("allocate(8), allocate(8), step()")
    keeper.park()
    full.touch()
    book.begin("step()")
    assert keeper.order(Verb.WAKE) == OUT_OF_MEMORY
    keeper.until(lambda: keeper.report.waits)
    full.unlink()
    assert (keeper.order(Verb.WAKE), book.result()) == (0, 2)


def test_a_parked_process_frees_and_ends_without_waking(keeper, notebook):
    book = notebook()
    book("allocate(8), create(4), allocate(2)")
    keeper.park()
    freed = "cuda.cuMemFree_v2(blocks[0]), cuda.cuMemRelease(blocks[1]), where()"
    assert book(freed) == (0, 0, (0, 2))
    keeper.until(lambda: keeper.report.movable_bytes == 2 * MIB)
    assert book.end() == (0, "")


def test_a_handle_keeps_its_meaning_when_the_driver_gives_its_value_again(keeper, notebook):
    book = notebook()
    book("create(4), allocate(2)")
    keeper.park()
    keeper.order(Verb.WAKE)
    book("cuda.cuMemFree_v2(blocks[1]), create(8), create(16)")
    assert book("len({blocks[n].value for n in (0, 2, 3)})") == 3
    assert book("cuda.cuMemRelease(blocks[0]), where()[0]") == (0, 24)
    assert book("cuda.cuMemRelease(blocks[2]), where()[0]") == (0, 16)


def test_a_reset_frees_what_its_context_had_allocated(notebook):
    assert notebook()("allocate(8), cuda.cuDevicePrimaryCtxReset_v2(0), where()") == (0, 0, (0, 0))


def test_what_is_shared_with_another_process_stays(keeper, notebook):
    book = notebook()
    book(
        "create(4), create(8), cuda.cuMemExportToShareableHandle(byref(c_uint()), blocks[0], 1, 0)"
    )
    assert keeper.park() == 0
    assert book("where()") == (4, 8)


@pytest.mark.parametrize(
    ("cell", "env", "why"),
    [
        ("allocate(2, 'cuMemAllocManaged')", {}, "managed memory"),
        ("0", {"STAND_IN_INTEGRATED": "1"}, "shares the system's memory"),
        ("cuda.cuGetProcAddress_v2(b'cuMemcpy', byref(c_void_p()), 14000, 0, 0)", {}, "newer"),
    ],
)
def test_what_cannot_be_parked_stays_and_says_why(keeper, notebook, cell, env, why):
    book = notebook(**env)
    book(f"allocate(8), {cell}")
    assert keeper.park() != 0
    assert why in OBSTACLES[keeper.report.obstacle]
    assert book("step(), where()[1]") == (1, 0)


def test_cuda_ipc_is_told_why_it_fails_and_works_without_parking(notebook):
    share = "allocate(8), cuda.cuIpcGetMemHandle(None, blocks[0])"
    book = notebook()
    assert book(share) == (0, 801)
    assert "--park-after never" in book.end()[1]
    assert notebook(**{PARKS: ""})(share) == (0, 0)


SOFT_SLICE = {PARKS: "", CAP: str(100 * MIB), MEMORY_LIMIT: "0=100M"}


def test_a_cap_binds_all_of_a_job_s_processes_together(notebook):
    """Each context takes 16 MiB."""
    first, second = (notebook(**SOFT_SLICE) for _ in "ab")
    assert first("allocate(20), create(10), allocate(10, 'cuMemAllocAsync')") == (0, 0, 0)
    assert second("free_mib()") == 28
    for way in ("allocate(30)", "create(30)", "allocate(30, 'cuMemAllocAsync')"):
        assert second(way) == OUT_OF_MEMORY
    assert "its other processes have 56 MiB" in second.await_line("are refused")
    assert first("cuda.cuMemFreeAsync(blocks[2], None)") == 0
    assert second("allocate(30), allocate(30)") == (0, OUT_OF_MEMORY)
    third = notebook(**SOFT_SLICE)
    assert third("cuda.cuDevicePrimaryCtxRetain(byref(c_void_p()), 0)") == OUT_OF_MEMORY
    first.process.kill()
    first.process.wait()
    assert second("allocate(50)") == 0


def test_a_fork_that_frees_what_it_has_inherited_changes_no_count(notebook):
    first, second = (notebook(**SOFT_SLICE) for _ in "ab")
    first("allocate(40)")
    first("os.wait() if os.fork() else os._exit(cuda.cuMemFreeAsync(blocks[0], None))")
    assert second("free_mib()") == 28


def test_a_capture_ends_with_its_context(keeper, notebook):
    book = notebook()
    book("cuda.cuStreamBeginCapture_v2(None, 0), cuda.cuDevicePrimaryCtxReset_v2(0)")
    assert book("allocate(8), cuda.cuMemFree_v2(blocks[0]), where()") == (0, 0, (0, 0))
    assert keeper.park() == 0


def test_a_process_that_is_let_through_takes_no_room_on_the_device(keeper, start):
    book = Notebook(start(NOTEBOOK, env=keeper.env))
    book.begin("begin(), allocate(8), create(4), step(), where()")
    keeper.until(lambda: keeper.report.waits)
    keeper.order(Verb.LET_THROUGH)
    assert book.result()[1:] == (0, 0, 1, (0, 12))
    assert book("allocate(4096), allocate(8, 'cuMemAllocAsync')") == (OUT_OF_MEMORY,) * 2
    assert keeper.order(Verb.WAKE) == 0
    assert book("step(), where()[0]") == (2, 12)
