"""Activity from GPM, NVML's own counters on Hopper and later."""

import math
import time
from collections.abc import Sequence
from functools import partial

import pynvml

from gpuyard.driver.gpm_window import GpmWindow, has_gpm
from gpuyard.driver.nvml import cause
from gpuyard.metrics.fields import COUNTERS, TRANSFERS
from gpuyard.metrics.sources.source import Activity, Key, Offer, Watch, keys_of
from gpuyard.model.gpu import Gpu
from gpuyard.model.units import MIB

# Counters refresh about every 100 ms. Two samples inside one refresh give 0 and success.
# nvml.h advises 100 ms between samples; but two that straddle a refresh span a whole one.
_SURELY_REFRESHED_S = 0.11
_POLL_S = 0.003
_TOO_SHORT = "the window was shorter than the counters' refresh (100 ms)"
_SENTINEL = "dram_active"  # its NaN is the driver's only sign of an empty window
_COSTLY = "gr_active"  # 2 ms of the driver's, a hundred times all the others


def offers(watch: Watch, gpus: Sequence[Gpu]) -> list[Offer]:
    """GPM serves every GPU that has it."""
    able = [gpu for gpu in gpus if gpu.index in watch.windows or has_gpm(watch.handles[gpu.index])]
    others = [gpu for gpu in gpus if gpu not in able]
    return [Offer(able, partial(GpmSource, watch)), Offer(others, problem="this GPU has no GPM")]


class GpmSource:
    """Counters for each GPU and instance. Its suspect values, the false zeros, become unknown."""

    fault = None

    def __init__(self, watch: Watch, gpus: Sequence[Gpu]) -> None:
        self._counters: dict[Key, _WindowReader] = {}
        for gpu in gpus:
            for index, gi in keys_of(gpu):
                opened = watch.windows.pop(index, None) if gi is None else None
                names = watch.names
                if gpu.mig_enabled and gi is None:  # its activity is summed from its instances'
                    names = [name for name in names if name in TRANSFERS]
                window = opened or GpmWindow(watch.handles[index], gi)
                self._counters[index, gi] = _WindowReader(window, names)

    def wait(self) -> None:
        """Until the counters have refreshed. The next `read` gives that window."""
        for counters in self._counters.values():
            counters.wait()

    def read(self) -> dict[Key, Activity]:
        """The activity since the last good read. Too soon, it is unknown and the window stays."""
        return {key: counters.read() for key, counters in self._counters.items()}

    def close(self) -> None:
        """Free the driver's buffers."""
        for counters in self._counters.values():
            counters.window.close()


class _WindowReader:
    def __init__(self, window: GpmWindow, names: Sequence[str]) -> None:
        self.window = window
        self._waited: Activity | None = None
        self._names = sorted(dict.fromkeys([_SENTINEL, *names]), key=lambda name: name == _COSTLY)
        self._cheap = len([name for name in self._names if name != _COSTLY])
        self._scales = [MIB if COUNTERS[name].is_bytes_s else 0.01 for name in self._names]
        self._request = pynvml.c_nvmlGpmMetricsGet_t()
        self._request.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        self._metrics = self._request.metrics[: len(self._names)]
        for metric, name in zip(self._metrics, self._names, strict=True):
            metric.metricId = COUNTERS[name].gpm

    def wait(self) -> None:
        deadline = time.monotonic() + 3 * _SURELY_REFRESHED_S
        while self.window.opened is not None and time.monotonic() < deadline:
            activity = self.read()
            if activity.unknown.get(_SENTINEL) != _TOO_SHORT:
                self._waited = activity
                return
            time.sleep(_POLL_S)

    def read(self) -> Activity:
        if self._waited:
            waited, self._waited = self._waited, None
            return waited
        try:
            activity, problem = self._close_window(), _TOO_SHORT
        except pynvml.NVMLError as error:
            activity, problem, self.window.opened = None, f"GPM failed: {cause(error)}", None
        return activity or Activity({}, dict.fromkeys(self._names, problem))

    def _close_window(self) -> Activity | None:
        opened, taken = self.window.opened, self.window.sample_end()
        activity = None
        if opened is not None:
            activity = self._evaluate(self._cheap)
            dram = self._metrics[0]
            # Should a driver not give the NaN, all zeros in a short window prove nothing either.
            unproven = taken - opened < _SURELY_REFRESHED_S and not any(activity.values.values())
            if unproven or (not dram.nvmlReturn and math.isnan(dram.value)):
                return None
            if _COSTLY in self._names:
                if self._no_sm_ran():
                    activity.values[_COSTLY] = 0.0
                else:
                    activity = self._evaluate(len(self._names))
        self.window.move_on(taken)
        return activity

    def _no_sm_ran(self) -> bool:
        """For not one cycle of the window, so that no kernel can have."""
        if "sm_active" not in self._names:
            return False
        metric = self._metrics[self._names.index("sm_active")]
        return not metric.nvmlReturn and bool(metric.value == 0)

    def _evaluate(self, count: int) -> Activity:
        """The first `count` metrics."""
        self._request.numMetrics = count
        self._request.sample1, self._request.sample2 = self.window.samples
        pynvml.nvmlGpmMetricsGet(self._request)
        values, unknown = {}, {}
        metrics = zip(self._names[:count], self._scales, self._metrics, strict=False)
        for name, scale, metric in metrics:
            code, value = metric.nvmlReturn, metric.value
            if code or not math.isfinite(value):
                unknown[name] = cause(pynvml.NVMLError(code or pynvml.NVML_ERROR_NOT_SUPPORTED))
            else:
                values[name] = round(value * scale, 6)
        return Activity(values, unknown)
