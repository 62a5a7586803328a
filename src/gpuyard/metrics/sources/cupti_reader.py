"""Sampling the GPU's performance monitors through CUPTI, in a process of its own.

CUPTI takes over 200 MiB and can crash, so this is started as a script, and needs only the standard
library. Its argument is JSON: the `library`, the GPUs' `uuids`, and for each field the alternative
`metrics`. For each line on standard input it prints one of JSON, with each GPU's `values` since the
line before, or its `error`. It ends when its input does.
"""

import ctypes
import json
import math
import os
import select
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from ctypes import c_char_p, c_int, c_size_t, c_uint8, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any, Protocol

_PM_SAMPLING = 1  # CUpti_ProfilerType
_SYSCLK_TRIGGER = 0  # the only trigger that Turing and the A100 have
_SAMPLE_CYCLES = 1 << 24  # about 20 ms
_BUFFER_BYTES = 16 << 20
_MOST_SAMPLES = 256
_IMAGE_FULL = 1  # CUpti_PmSampling_DecodeStopReason
_DRAIN_S = 0.5
_FIRST_WINDOW_S = 0.1
_SLOWEST_START_S = 0.5  # an idle GPU may have a very low clock

_MONITOR = {"pPmSamplingObject": c_void_p}
_HOST = {"pHostObject": c_void_p}
_IMAGE = {"pCounterDataImage": c_void_p, "counterDataImageSize": c_size_t}
_CONFIG = {"configImageSize": c_size_t, "pConfigImage": c_void_p}
# Each function takes one structure. These are its fields after `structSize` and `pPriv`.
# fmt: off
PARAMETERS: dict[str, Mapping[str, Any]] = {
    "cuptiProfilerInitialize": {},
    "cuptiDeviceGetChipName": {"deviceIndex": c_size_t, "pChipName": c_char_p},
    "cuptiProfilerHostInitialize": {
        "profilerType": c_int, "pChipName": c_char_p, "pCounterAvailabilityImage": c_void_p,
        **_HOST},
    "cuptiProfilerHostDeinitialize": _HOST,
    "cuptiProfilerHostConfigAddMetrics": {
        **_HOST, "ppMetricNames": c_void_p, "numMetrics": c_size_t},
    "cuptiProfilerHostGetConfigImageSize": {**_HOST, "configImageSize": c_size_t},
    "cuptiProfilerHostGetConfigImage": {**_HOST, **_CONFIG},
    "cuptiProfilerHostGetNumOfPasses": {**_CONFIG, "numOfPasses": c_size_t},
    "cuptiProfilerHostEvaluateToGpuValues": {
        **_HOST, **_IMAGE, "rangeIndex": c_size_t, "ppMetricNames": c_void_p,
        "numMetrics": c_size_t, "pMetricValues": c_void_p},
    "cuptiPmSamplingEnable": {"deviceIndex": c_size_t, **_MONITOR},
    "cuptiPmSamplingSetConfig": {
        **_MONITOR, "configSize": c_size_t, "pConfig": c_void_p, "hardwareBufferSize": c_size_t,
        "samplingInterval": c_uint64, "triggerMode": c_int, "hwBufferAppendMode": c_int},
    "cuptiPmSamplingGetCounterDataSize": {
        **_MONITOR, "pMetricNames": c_void_p, "numMetrics": c_size_t, "maxSamples": c_uint32,
        "counterDataSize": c_size_t},
    "cuptiPmSamplingCounterDataImageInitialize": {
        **_MONITOR, "counterDataSize": c_size_t, "pCounterData": c_void_p},
    "cuptiPmSamplingStart": _MONITOR,
    "cuptiPmSamplingDecodeData": {
        **_MONITOR, **_IMAGE, "decodeStopReason": c_int, "overflow": c_uint8},
    "cuptiPmSamplingGetCounterDataInfo": {
        **_IMAGE, "numTotalSamples": c_size_t, "numPopulatedSamples": c_size_t,
        "numCompletedSamples": c_size_t},
    "cuptiPmSamplingCounterDataGetSampleInfo": {
        **_MONITOR, **_IMAGE, "sampleIndex": c_size_t, "startTimestamp": c_uint64,
        "endTimestamp": c_uint64},
    "cuptiPmSamplingStop": _MONITOR,
    "cuptiPmSamplingDisable": _MONITOR,
}
# fmt: on

Metrics = Mapping[str, Sequence[str]]


class CuptiError(Exception):
    """A call that failed, with its CUptiResult or CUresult."""

    def __init__(self, call: str, code: int) -> None:
        self.call, self.code = call, code


@cache
def structure(function: str) -> Any:
    """The type of a function's argument."""
    fields = [("structSize", c_size_t), ("pPriv", c_void_p), *PARAMETERS[function].items()]
    return type(function, (ctypes.Structure,), {"_fields_": fields})


def structure_size(function: str) -> int:
    """As CUPTI counts it: to the end of the last field, without padding."""
    last = getattr(structure(function), structure(function)._fields_[-1][0])
    return int(last.offset + last.size)


class Cupti:
    """The loaded library."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)

    def __call__(self, function: str, *values: Any) -> Any:
        """Call with the leading fields' values, and give the structure back."""
        fields = (ctypes.addressof(v) if isinstance(v, ctypes.Array) else v for v in values)
        argument = structure(function)(structure_size(function), None, *fields)
        if code := getattr(self._library, function)(ctypes.byref(argument)):
            raise CuptiError(function, code)
        return argument


class CounterConfig:
    """The hardware's set-up for some metrics on one kind of chip. Making it needs no GPU."""

    def __init__(self, cupti: Cupti, chip: bytes, names: Sequence[str]) -> None:
        self.names = (c_char_p * len(names))(*(name.encode() for name in names))
        self.host = cupti("cuptiProfilerHostInitialize", _PM_SAMPLING, chip).pHostObject
        cupti("cuptiProfilerHostConfigAddMetrics", self.host, self.names, len(names))
        size = cupti("cuptiProfilerHostGetConfigImageSize", self.host).configImageSize
        self.image = ctypes.create_string_buffer(size)
        cupti("cuptiProfilerHostGetConfigImage", self.host, size, self.image)
        self.passes: int = cupti("cuptiProfilerHostGetNumOfPasses", size, self.image).numOfPasses


def one_pass(cupti: Cupti, chip: bytes, metrics: Metrics) -> dict[str, list[str]]:
    """For as many fields as the chip can sample at once, the metrics to add up."""
    chosen: dict[str, list[str]] = {}
    for field, alternatives in metrics.items():
        for parts in (alternative.split("+") for alternative in alternatives):
            try:
                config = CounterConfig(cupti, chip, [*_flat(chosen), *parts])
            except CuptiError as refusal:
                if refusal.call == "cuptiProfilerHostInitialize":
                    raise
                continue  # the chip has no such metric
            cupti("cuptiProfilerHostDeinitialize", config.host)
            if config.passes == 1:
                chosen[field] = parts
                break
    return chosen


def _flat(chosen: Mapping[str, list[str]]) -> list[str]:
    return [name for parts in chosen.values() for name in parts]


class Counters(Protocol):
    """The counters of one GPU."""

    def drain(self) -> None:
        """Empty the hardware's buffer."""

    def take(self) -> dict[str, float]:
        """Each field's mean since the last call. Empty if no sample has ended."""

    def close(self) -> None:
        """Give them up."""


class PmSampling:
    """The running counters of the GPU with this CUDA index."""

    def __init__(self, cupti: Cupti, index: int, chip: bytes, fields: dict[str, list[str]]) -> None:
        self._cupti, self._fields = cupti, fields
        self._config = config = CounterConfig(cupti, chip, _flat(fields))
        self._sums, self._ns = [0.0] * len(config.names), 0
        self._next_is_first = True
        self._monitor = monitor = cupti("cuptiPmSamplingEnable", index).pPmSamplingObject
        try:
            set_up = (len(config.image), config.image, _BUFFER_BYTES, _SAMPLE_CYCLES)
            cupti("cuptiPmSamplingSetConfig", monitor, *set_up, _SYSCLK_TRIGGER)
            wanted = (config.names, len(config.names), _MOST_SAMPLES)
            size = cupti("cuptiPmSamplingGetCounterDataSize", monitor, *wanted).counterDataSize
            self._data = ctypes.create_string_buffer(size)
            cupti("cuptiPmSamplingCounterDataImageInitialize", monitor, size, self._data)
            cupti("cuptiPmSamplingStart", monitor)
        except CuptiError:
            cupti("cuptiPmSamplingDisable", monitor)
            raise
        self._first_due = time.monotonic() + _SLOWEST_START_S

    def drain(self) -> None:
        """Add the hardware's samples to the sums, each by its length."""
        cupti, monitor, data = self._cupti, self._monitor, (self._data, len(self._data))
        names = self._config.names
        values = (ctypes.c_double * len(names))()
        while True:
            decoded = cupti("cuptiPmSamplingDecodeData", monitor, *data)
            if decoded.overflow:
                raise CuptiError("the hardware's buffer overflowed, so decoding", 0)
            count = cupti("cuptiPmSamplingGetCounterDataInfo", *data).numCompletedSamples
            for sample in range(count):
                info = cupti("cuptiPmSamplingCounterDataGetSampleInfo", monitor, *data, sample)
                ns = info.endTimestamp - info.startTimestamp
                where = (self._config.host, *data, sample)
                cupti("cuptiProfilerHostEvaluateToGpuValues", *where, names, len(names), values)
                # The very first is dated from when CUPTI was loaded, so its length is wrong.
                if ns > 0 and not self._next_is_first:
                    self._sums = [s + v * ns for s, v in zip(self._sums, values, strict=True)]
                    self._ns += ns
                self._next_is_first = False
            cupti("cuptiPmSamplingCounterDataImageInitialize", monitor, len(self._data), self._data)
            if decoded.decodeStopReason != _IMAGE_FULL:
                return

    def take(self) -> dict[str, float]:
        """Each field's mean since the last call. Empty if no sample has ended."""
        self.drain()
        while not self._ns and time.monotonic() < self._first_due:
            time.sleep(_FIRST_WINDOW_S / 2)
            self.drain()
        self._first_due = 0
        if not self._ns:
            return {}
        sums = dict(zip(_flat(self._fields), self._sums, strict=True))
        ns, self._ns, self._sums = self._ns, 0, [0.0] * len(sums)
        means = {field: sum(sums[p] for p in parts) / ns for field, parts in self._fields.items()}
        return {field: mean for field, mean in means.items() if math.isfinite(mean)}

    def close(self) -> None:
        """Give the counters up."""
        self._cupti("cuptiPmSamplingStop", self._monitor)
        self._cupti("cuptiPmSamplingDisable", self._monitor)


def _cuda_indices() -> dict[str, int]:
    """By UUID, without its dashes. No context is made, so the GPUs list no process."""
    cuda, count = ctypes.CDLL("libcuda.so.1"), c_int()
    if code := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        raise CuptiError("cuInit", code)
    indices = {}
    for index in range(count.value):
        device, uuid = c_int(), ctypes.create_string_buffer(16)
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetUuid(uuid, device)
        indices[f"GPU{uuid.raw.hex()}"] = index
    return indices


def _opener(library: str, metrics: Metrics) -> Callable[[str], Counters]:
    @cache
    def started() -> tuple[dict[str, int], Cupti]:
        indices, cupti = _cuda_indices(), Cupti(library)
        cupti("cuptiProfilerInitialize")
        return indices, cupti

    @cache
    def fields_of(chip: bytes) -> dict[str, list[str]]:
        return one_pass(started()[1], chip, metrics)

    def open_counters(uuid: str) -> Counters:
        indices, cupti = started()
        if (index := indices.get(uuid.replace("-", ""))) is None:
            raise OSError("CUDA does not list this GPU")
        chip = cupti("cuptiDeviceGetChipName", index).pChipName
        return PmSampling(cupti, index, chip, fields_of(chip))

    return open_counters


def answer_requests(uuids: Sequence[str], open_counters: Callable[[str], Counters]) -> None:
    """Speak the protocol of this module's description."""
    running: dict[str, Counters] = {}
    failed: dict[str, dict[str, Any]] = {}

    def attempt(uuid: str, step: Callable[..., Any], *args: str) -> Any:
        try:
            return step(*args)
        except CuptiError as refusal:
            failed[uuid] = {"error": f"{refusal.call} failed", "code": refusal.code}
        except (OSError, AttributeError) as error:  # a library, or a function in it, is missing
            failed[uuid] = {"error": str(error)}
        running.pop(uuid, None)
        return None

    for uuid in uuids:
        if counters := attempt(uuid, open_counters, uuid):
            running[uuid] = counters
    time.sleep(_FIRST_WINDOW_S if running else 0)
    while True:
        if not select.select([sys.stdin], [], [], _DRAIN_S)[0]:
            for uuid, counters in list(running.items()):
                attempt(uuid, counters.drain)
        elif os.read(sys.stdin.fileno(), 1):
            taken = {u: {"values": attempt(u, c.take)} for u, c in list(running.items())}
            print(json.dumps(taken | failed), flush=True)
        else:
            break
    for uuid, counters in list(running.items()):
        attempt(uuid, counters.close)


if __name__ == "__main__":
    order = json.loads(sys.argv[1])
    answer_requests(order["uuids"], _opener(order["library"], order["metrics"]))
    os._exit(0)  # CUPTI's own teardown is slow, and the counters are already free
