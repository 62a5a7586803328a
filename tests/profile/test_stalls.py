"""From samples and operations to lines and their shares."""

import numpy as np
import pytest

from gpuyard.profile.lines.join import Activity, Lines, traces_of
from gpuyard.profile.lines.sites import site_of
from gpuyard.profile.lines.stacks import Frame, Stacks
from gpuyard.profile.lines.stalls import idle_shares
from gpuyard.profile.lines.threads import driving_thread
from gpuyard.profile.lines.windows import Span, Window, Work, pause_after, span_of
from gpuyard.profile.recording.traces import LineTime, Site, Trace, Tracing

LIB, STD = "/env/lib/python3.12/site-packages", "/usr/lib/python3.12"
LOADER = f"{LIB}/torch/utils/data/dataloader.py"
FETCH = (f"{LIB}/torch/utils/data/_utils/fetch.py", "_MapDatasetFetcher.fetch")
OWN = ("/home/a/train.py", "<module>")


@pytest.mark.parametrize(
    ("stack", "source", "expected"),
    [
        (
            [
                OWN,
                (LOADER, "_Iter.__next__"),
                (LOADER, "_Iter._get_data"),
                (f"{STD}/queue.py", "get"),
            ],
            "",
            (0, "workers", "torch.utils.data.dataloader._Iter._get_data"),
        ),
        ([OWN, FETCH, ("/home/a/data.py", "Set.__getitem__")], "", (2, "loading", None)),
        (
            [OWN, (f"{LIB}/torch/serialization.py", "save")],
            "",
            (0, "file", "torch.serialization.save"),
        ),
        ([("/wenet/bin/train.py", "main"), (f"{LIB}/torch/b.py", "f")], "", (0, None, "torch.b.f")),
        (
            [
                ("/env/bin/a", "<module>"),
                (f"{LIB}/click/core.py", "main"),
                (f"{LIB}/a/b.py", "run"),
            ],
            "",
            (2, None, None),
        ),
        ([OWN], "f.write(row)", (0, "file", None)),
        ([OWN], "with self._lock:", (0, "waiting", None)),
        ([OWN], "with torch.no_grad():", (0, None, None)),
        ([OWN, (f"{STD}/queue.py", "Queue.get")], "", (0, "waiting", "queue.Queue.get")),
        (
            [OWN, (f"{LIB}/jax/_src/compiler.py", "compile")],
            "",
            (0, "compiling", "jax._src.compiler.compile"),
        ),
        ([OWN, ("/tmp/torchinductor_a/x/y.py", "call")], "", (0, None, "y.call")),
        (
            [(f"{LIB}/ipykernel/app.py", "start"), ("/tmp/ipykernel_1/2.py", "<module>")],
            "",
            (1, None, None),
        ),
        ([("<string>", "<module>"), (f"{LIB}/numpy/a.py", "f")], "", (0, None, "numpy.a.f")),
        (
            [
                ("/env/bin/tool", "<module>"),
                (f"{LIB}/tool/a.py", "run"),
                (f"{LIB}/torch/b.py", "f"),
            ],
            "",
            (1, None, "torch.b.f"),
        ),
    ],
)
def test_the_users_own_line_and_what_is_beneath_it(stack, source, expected):
    frames = tuple(Frame(file, at, function) for at, (file, function) in enumerate(stack, 1))
    site = site_of(frames, lambda _: source)
    assert (site.line - 1, site.cause, site.call) == expected


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("log(api_key=f'abc{x}')", "log(api_key=f'***')"),
        ('get(url, auth=("me", "abc"))', 'get(url, auth=("***", "***"))'),
        ("connect('postgresql://me:abc@db')", "connect('***')"),
        ("login('abc \\", "login('***'"),
        ("tokenizer('a text')", "tokenizer('a text')"),
    ],
)
def test_what_could_be_a_secret_is_masked(source, shown):
    assert site_of((Frame("a.py", 1, "f"),), lambda _: source).source == shown


def work(*times, has_more=False):
    start, end = np.array(times, float).reshape(-1, 2).T
    return Work(
        start, end, np.ones(len(start), np.uint64), np.ones(len(start), np.uint32), has_more
    )


@pytest.mark.parametrize(
    ("there", "before", "expected"),
    [
        (work((10.5, 11)), None, Span(10.5, 12, True)),
        (work((10.5, 11), has_more=True), None, Span(10.5, 11, False, has_more=True)),
        (work(has_more=True), None, None),
        (None, Span(8, 9.999, False), None),
        (None, Span(8, 9.999, True), Span(10, 12, True)),
        (None, Span(8, 9, True), None),
    ],
)
def test_a_window_vouches_only_for_what_it_has_seen(there, before, expected):
    window = Window(10, 12, {"gpu": there} if there else {}, {}, 1)
    assert span_of([window], "gpu", before) == expected


@pytest.mark.parametrize(("operations", "pause_s"), [(100, 0), (5000, 1.9)])
def test_tracing_pauses_for_as_long_as_it_has_cost(operations, pause_s):
    assert pause_after([Window(0, 0.1, {}, {}, operations)]) == pytest.approx(pause_s)


SITES = {n: Site(id=n, file="a.py", line=n, function="f") for n in range(3)}


def by_line(traces, busy=None):
    shares = idle_shares(Tracing(list(traces), SITES, {}), busy)
    return {site.line: share for (site, _), share in shares.items() if site}


@pytest.mark.parametrize("step_s", [0.003, 0.02, 0.3])
def test_shares_are_right_even_where_a_step_is_shorter_than_a_sample(step_s):
    """Line 0 waits for the GPU, 1 runs as that works for half of its time, and 2 is a stall."""
    random, rate, seconds = np.random.default_rng(1), 250, 30
    starts = np.arange(0, seconds, step_s)
    kernels = work(*np.column_stack([starts, starts + 0.5 * step_s]))
    times = np.cumsum(random.exponential(1 / rate, rate * seconds * 2))
    times = times[times < seconds]
    sites = np.searchsorted([0.3, 0.7], times % step_s / step_s)
    changes = np.append(True, sites[1:] != sites[:-1])
    activity = Activity("gpu", 100, [Span(0, seconds, False)], [(kernels, {1: "k"})], [])
    lines = Lines(times[changes], sites[changes], seconds, rate)
    traces = traces_of(activity, lines, np.arange(0, seconds + 0.1, 0.25).tolist(), lambda _: 0)
    assert by_line(traces) == pytest.approx({0: 0, 1: 0.2, 2: 0.3}, abs=0.025)


def test_the_gpus_own_pause_between_queued_kernels_is_no_stall():
    starts = np.arange(0, 1, 105e-6)
    kernels = work(*np.column_stack([starts, starts + 100e-6]))
    activity = Activity("gpu", 100, [Span(0, 1, False)], [(kernels, {1: "k"})], [])
    (trace,) = traces_of(activity, None, [0, 1], lambda _: 0)
    assert trace.idle_s < 0.001


def test_a_rare_stall_between_the_windows_gets_what_the_counters_leave_unexplained():
    lines = (LineTime(0, 8, 0, 1, 0.5, 0, 0), LineTime(1, 2, 0, 0, 0, 0, 0))
    trace = Trace(uuid="gpu", time=10, seconds=10, lines=lines)
    assert by_line([trace], busy=0.4) == pytest.approx({0: 0.4, 1: 0.2})
    assert by_line([trace], busy=0.6) == pytest.approx({0: 0.4, 1: 0})


def test_an_untraced_sync_does_not_get_the_blame_for_a_pause_that_the_counters_place():
    lines = (LineTime(0, 5, 0, 0, 0, 0, 0), LineTime(1, 5, 5, 0, 0, 0, 0))
    trace = Trace(uuid="gpu", time=10, seconds=10, lines=lines)
    assert by_line([trace], busy=0.5) == pytest.approx({0: 0, 1: 0.5})


def test_the_idle_time_of_more_lines_than_a_trace_keeps_still_counts():
    times = np.arange(0, 5, 0.004)
    lines = Lines(times, np.arange(len(times)) % 150, 5, 250)
    activity = Activity("gpu", 100, [Span(0, 5, False)], [(work((0, 0.001)), {1: "k"})], [])
    tracing = Tracing(list(traces_of(activity, lines, [0, 5], lambda _: 0)), SITES, {})
    kept = {n: Site(id=n, file="a.py", line=n, function="f") for n in range(150)}
    shares = idle_shares(tracing._replace(sites=kept), None)
    assert sum(shares.values()) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("has_more", "start"), [(False, 10), (True, 11.5)])
def test_a_window_that_the_tracing_ran_on_into_vouches_for_all_unless_work_was_queued(
    has_more, start
):
    busy = work((9, 10.001))._replace(has_more=has_more)
    before = span_of([Window(8, 10, {"gpu": busy}, {}, 1)], "gpu", None)
    assert (
        span_of([Window(10, 12, {"gpu": work((11.5, 11.6))}, {}, 1)], "gpu", before).start == start
    )


def test_without_counters_a_window_that_opens_in_a_long_pause_comes_to_vouch_for_it():
    window, before = Window(10, 12, {"gpu": work((11.5, 11.6))}, {}, 1), Span(8, 9, False, 0.1)
    starts = [span_of([window], "gpu", before, guesses).start for guesses in (False, True)]
    assert starts == [11.5, 10.1]


@pytest.mark.parametrize(("works_s", "takes_over"), [(0.001, False), (0.05, True)])
def test_a_heartbeat_does_not_take_the_place_of_a_main_thread_that_waits(works_s, takes_over):
    blocked, beat, work = (
        (Frame("/a/train.py", line, function),)
        for line, function in ((1, "<module>"), (2, "beat"), (3, "beat"))
    )
    main = [(0, blocked)]
    other = [change for at in range(5) for change in ((at, work), (at + works_s, beat))]
    stacks = Stacks({1: main, 2: other}, 5, 250)
    found = driving_thread(stacks, None, lambda one: one != work, np.empty(0))
    assert found == (other if takes_over else main)


@pytest.mark.parametrize(("starts", "takes_over"), [([1.1, 3.9], True), ([0.5, 1.1, 4.5], False)])
def test_another_thread_counts_only_while_it_feeds_the_gpu_and_the_main_one_waits(
    starts, takes_over
):
    before, joins, after, serves = ((Frame("/a/serve.py", n, "<module>"),) for n in (1, 2, 3, 4))
    main = [(0, before), (1, joins), (4, after)]
    stacks = Stacks({1: main, 2: [(0.9, serves)]}, 5, 250)
    found = driving_thread(stacks, None, lambda one: one == joins, np.array(starts))
    assert found == [(0, before), (1, serves if takes_over else joins), (4, after)]


@pytest.mark.parametrize(
    ("source", "idle_s", "cause"),
    [("loss.item()", 0.04, "sync"), ("loss.item()", 0.6, "launches"), ("f(x)", 0.04, "launches")],
)
def test_the_gap_after_a_sync_is_not_taken_for_small_launches(source, idle_s, cause):
    site = Site(file="train.py", line=1, function="train", source=source)
    line = LineTime(0, 1, 0, 1, idle_s, 0, idle_s)
    times = dict.fromkeys(("seconds", "traced_s", "idle_s", "copying_s", "kernel_s", "wide_s"), 1)
    trace = Trace(uuid="gpu", time=1, lines=(line,), **times)
    assert list(idle_shares(Tracing([trace], {0: site}, {}), None)) == [(site, cause)]
