"""`--rate`, on the lines that tqdm itself formats."""

import os
import re
import sys
import time

import pytest
from tqdm import tqdm

from gpuyard.profile.printed_rate import rate_in
from gpuyard.profile.rates import RateMeter, RateOptions

PATTERNS = ["it/s", "([0-9.]+) it/s", "([0-9.]+)it/s", r"([\d.]+) ?(?:it/s|s/it)"]


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(
    "options",
    [{}, {"total": None}, {"postfix": "loss=0.5"}, {"unit_scale": True}, {"prefix": "Epoch 3"}],
)
@pytest.mark.parametrize("rate", [19.93, 1 / 1.3, 1 / 250, 2500])
def test_tqdm_is_read_as_a_rate_in_both_its_forms(pattern, options, rate):
    line = tqdm.format_meter(5000, elapsed=9, rate=rate, **({"total": 9000} | options))
    assert rate_in(line, re.compile(pattern)).rate == pytest.approx(rate, rel=0.005)


@pytest.mark.parametrize("unit", ["keys", " samples"])
@pytest.mark.parametrize("rate", [4, 0.25])
def test_a_bar_may_have_a_unit_of_its_own(unit, rate):
    line = tqdm.format_meter(5, 9, 9, rate=rate, unit=unit)
    assert rate_in(line, re.compile(f"{unit}/s")).rate == rate


@pytest.mark.parametrize(
    ("line", "pattern", "rate"),
    [
        ("1/9 [00:01<00:10,  1.25s/it]", "([0-9.]+)s/it", 0.8),
        ("10/10 ━━━ 1s 20ms/step - loss: 3", r"(\d+)m?s/step", 50),
        ("0.5 s/step", "s/step", 2),
        ("step 7: 1,250.5 tokens/s", "tokens/s", 1250.5),
        ("Requests/sec:   19.90", r"Requests/sec:\s+([0-9.]+)", 19.9),
        ("0/9 [00:00<?, ?it/s]", "it/s", None),
        ("0.00 it/s", "it/s", None),
    ],
)
def test_a_time_for_each_step_is_turned_into_a_rate(line, pattern, rate):
    found = rate_in(line, re.compile(pattern))
    assert (found and found.rate) == rate


def test_a_bar_that_only_loads_the_model_is_not_the_job_s_rate():
    meter = RateMeter(RateOptions(re.compile("it/s")))
    with meter.reading() as pipe:
        lines = [tqdm.format_meter(n, 99, 1, rate=900, prefix="Loading") for n in range(99)]
        os.write(pipe, "\r".join([*lines, ""]).encode())
        for epoch in range(3):
            time.sleep(0.3)
            line = tqdm.format_meter(1, 50, 1, rate=0.5, prefix=f"Epoch {epoch}")
            os.write(pipe, f"{line}\r".encode())
    assert meter.throughput().rate == 0.5


def test_the_manual_s_pattern_reads_a_real_bar(on):
    code = "import time, tqdm\nfor _ in tqdm.trange(2): time.sleep(1.1)"
    done = on("h200").spawn("profile", "--rate", "it/s", sys.executable, "-c", code)
    assert 0.3 < float(re.search(r"Throughput: ([\d.]+)", done.stdout)[1]) <= 0.91
