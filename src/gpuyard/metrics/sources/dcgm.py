"""Activity from DCGM's host engine, for the data-centre GPUs before Hopper.

It is read through one `dcgmi dmon` for each GPU model, by the source of DCGM 4.6. Two kinds of
reading are suspect: one above 1, and a larger instance that reads as busy as the ratio of the
sizes, such as 1/2 or 1/3, beside a smaller one.
"""

import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from gpuyard.host.host import Host
from gpuyard.host.marker import change_under_way
from gpuyard.metrics.fields import ACTIVITIES, FIELDS
from gpuyard.metrics.sources.dcgmi_text import (
    DmonParser,
    gpu_entities,
    instance_entities,
    out_of_range,
    profiling_fields,
)
from gpuyard.metrics.sources.source import Activity, Key, Offer, Watch, keys_of
from gpuyard.model.errors import GpuyardError
from gpuyard.model.gpu import Gpu

_MIN_DELAY_S = 0.1  # DCGM refuses faster watches of profiling fields
_FIRST_ROWS_S = 6.0
_WARM_UP_S = 2.0  # after which a field that is still N/A is taken to stay so
_RETRY_S = 1.0  # doubles with each failure in a row
_LONGEST_WHILE_DOWN_S = 8.0
_LONGEST_WHILE_REFUSED_S = 60.0
_QUERY_TIMEOUT_S = 5.0
_NOT_INSTALLED = "install DCGM (datacenter-gpu-manager) and start it"


class _Refused(GpuyardError):
    """The engine answers, but will not watch the counters."""


class _Unsupported(_Refused):
    """The engine has no profiling fields for these GPUs."""


class _Watches(NamedTuple):
    """Each entity's row label with what it stands for, and the field ids that DCGM offers."""

    entities: dict[str, Key]
    offered: set[int]


def offers(watch: Watch, gpus: Sequence[Gpu]) -> Iterator[Offer]:
    """One for the GPUs of each model, since DCGM will not profile unlike ones together."""
    by_model: dict[str | None, list[Gpu]] = {}
    for gpu in gpus:
        by_model.setdefault(gpu.name, []).append(gpu)
    for name, alike in by_model.items():
        if "GeForce" in (name or "") or (alike[0].capability or (7, 0)) < (7, 0):
            yield Offer(alike, problem="DCGM cannot profile it")
        elif watch.host.program("dcgmi") is None:
            yield Offer(alike, problem=_NOT_INSTALLED)
        else:
            try:
                yield Offer(alike, partial(DcgmStream, watch, _discover(watch.host, alike)))
            except (GpuyardError, OSError) as error:
                yield Offer(alike, partial(DcgmStream, watch, None), str(error))


class DcgmStream:
    """One `dcgmi dmon` for GPUs of one model.

    A thread reads it and starts it again when it ends. Old rows are dropped, never served.
    """

    def __init__(self, watch: Watch, found: _Watches | None, gpus: Sequence[Gpu]) -> None:
        self._host, self._gpus = watch.host, gpus
        self._fields = [field for field in FIELDS if field.name in watch.names]
        self._delay_s = max(watch.interval_s, _MIN_DELAY_S)
        self._rows: dict[Key, tuple[float, dict[str, float]]] = {}
        self._problem: str | None = None
        self._unsupported = False
        self.fault: str | None = None
        self._process: subprocess.Popen[str] | None = None
        self._started = time.monotonic()
        self._settled, self._closed = threading.Event(), threading.Event()
        self._starting = threading.Lock()
        threading.Thread(target=self._keep_open, args=(found,), daemon=True).start()

    def wait(self) -> None:
        """Until every entity has values, it is clear that it will have none, or a change begins."""
        while time.monotonic() < self._started + _FIRST_ROWS_S:
            if self._settled.wait(0.2) or change_under_way(self._host):
                return

    def read(self) -> dict[Key, Activity]:
        """The latest row of each GPU and instance."""
        found, why = {}, self._problem or "DCGM has no value for it"
        for gpu in self._gpus:
            for key in keys_of(gpu):
                values = self._fresh(key)
                unknown = {field.name: why for field in self._fields if field.name not in values}
                suspect = out_of_range(values) or _capped(gpu, key[1], values)
                found[key] = Activity(values, unknown, suspect)
        served = self._unsupported or any(activity.values for activity in found.values())
        overdue = time.monotonic() - self._started > _FIRST_ROWS_S + 2 * self._delay_s
        silent = "DCGM sends no values; restart nvidia-dcgm" if overdue else None
        self.fault = None if served else self._problem or silent
        return found

    def close(self) -> None:
        """End dcgmi, which ends its watches."""
        with self._starting:
            self._closed.set()
            if self._process:
                self._process.kill()
                self._process.wait()

    def _fresh(self, key: Key) -> dict[str, float]:
        arrived, values = self._rows.get(key, (0, {}))
        return values if time.monotonic() - arrived < 2 * self._delay_s + 1 else {}

    def _keep_open(self, found: _Watches | None) -> None:
        retry_s = _RETRY_S
        while not self._closed.is_set():
            longest_s = _LONGEST_WHILE_DOWN_S
            try:
                self._follow(*(found or _discover(self._host, self._gpus)))
            except (GpuyardError, OSError) as error:
                self._problem, self._unsupported = str(error), isinstance(error, _Unsupported)
                if isinstance(error, _Refused):
                    longest_s = _LONGEST_WHILE_REFUSED_S
            worked = any(values for _, values in self._rows.values())
            retry_s = _RETRY_S if worked else min(2 * retry_s, longest_s)
            found, self._rows = None, {}
            self._settled.set()
            self._closed.wait(retry_s)

    def _follow(self, entities: dict[str, Key], offered: set[int]) -> None:
        watched = [field for field in self._fields if field.id in offered]
        field_ids = sorted({1001, *(field.id for field in watched)})
        names = (label.replace("GPU-I ", "i:").replace("GPU ", "") for label in entities)
        argv = [*(self._host.program("dcgmi") or ["dcgmi"]), "dmon", "-i", ",".join(names)]
        argv += ["-e", ",".join(map(str, field_ids)), "-d", str(round(self._delay_s * 1000))]
        with self._starting:
            if self._closed.is_set():
                return
            # In a session of its own, so that a Ctrl-C meant for a job does not end it.
            self._process = process = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        parser, said = DmonParser(), ""
        needed = {field.name for field in watched if field.name in ACTIVITIES}
        partial_since: dict[Key, float] = {}
        with process:
            for line in process.stdout or ():
                row = None
                with suppress(ValueError):  # a row with blank cells
                    row = parser.row(line)
                if row is None or row.entity not in entities:
                    said = line if line.strip() and not said.startswith("Error") else said
                    continue
                key, now, values = entities[row.entity], time.monotonic(), row.values
                if needed <= values.keys() or not values:
                    partial_since.pop(key, None)
                elif now - partial_since.setdefault(key, now) < _WARM_UP_S:
                    values = {}  # fields arrive one by one, and a verdict on some would be wrong
                self._rows[key] = (now, values)
                if values:
                    self._problem, self._unsupported, said = None, False, ""
                if not self._settled.is_set() and all(map(self._fresh, entities.values())):
                    self._settled.set()
        if "setting watches" in said:
            raise _Refused(
                f"DCGM will not watch the counters ({_last_line(said)}); it needs root, its "
                "profiling module, and no other profiler on the node"
            )
        raise _down(said)


def _discover(host: Host, alike: Sequence[Gpu]) -> _Watches:
    def query(*args: str) -> str:
        answer = host.run(["dcgmi", *args], _QUERY_TIMEOUT_S)
        if answer.returncode and args[0] == "profile":
            said = _last_line(answer.stdout + answer.stderr)
            raise _Unsupported(f"DCGM cannot profile this GPU ({said})")
        if answer.returncode:
            raise _down(answer.stdout + answer.stderr)
        return answer.stdout

    numbers = gpu_entities(query("discovery", "-l"))
    gpus = {gpu.uuid: gpu for gpu in alike if gpu.uuid and gpu.uuid in numbers}
    if not gpus:
        raise _Unsupported("DCGM does not list this GPU")
    entities: dict[str, Key] = {f"GPU {numbers[u]}": (g.index, None) for u, g in gpus.items()}
    if any(gpu.instances for gpu in gpus.values()):
        for (uuid, gi), number in instance_entities(query("discovery", "-c")).items():
            if uuid in gpus:
                entities[f"GPU-I {number}"] = (gpus[uuid].index, gi)
    offered = profiling_fields(query("profile", "-l", "-i", str(numbers[min(gpus)])))
    if 1002 not in offered:
        raise _Unsupported("DCGM has no SM activity for this GPU")
    return _Watches(entities, offered)


def _capped(gpu: Gpu, gi: int | None, values: Mapping[str, float]) -> str | None:
    """Beside smaller instances, DCGM can scale a larger one so that fully busy reads 1/2 or 1/3."""
    if gi is None:
        return None
    slices = {instance.gi: instance.profile.slices for instance in gpu.instances}
    smallest = min(slices.values())
    cap = smallest / slices[gi]
    if cap < 1 and 0.85 * cap <= values.get("gr_active", 0) <= 1.03 * cap:
        return (
            f"it reads {smallest}/{slices[gi]} busy, where DCGM is known to cap "
            "an instance beside smaller ones"
        )
    return None


def _down(output: str) -> GpuyardError:
    return GpuyardError(
        f"DCGM's engine does not answer ({_last_line(output)}); "
        "start it: systemctl start nvidia-dcgm"
    )


def _last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2].removeprefix("Error: ").rstrip(".") or "no message"
