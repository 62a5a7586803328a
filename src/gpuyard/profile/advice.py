"""The figures behind a verdict, what to try, and what else is worth a note."""

from msgspec import Struct

from gpuyard.model.reading import Reading
from gpuyard.model.units import format_percent as percent
from gpuyard.model.units import format_size
from gpuyard.profile.verdict import (
    NARROW_BELOW,
    Verdict,
    busiest_pipe,
    busy_share,
    nvlink_bytes_s,
    pcie_bytes_s,
    verdict_of,
)

_THROTTLES = {0x4: "its power limit", 0x60: "heat", 0x88: "a hardware slowdown"}
_LEADS: dict[Verdict, str] = {
    "memory-bound": "The GPU is busy, at the pace of its memory. Feeding it faster gains little.",
    "latency-bound": "The GPU is busy, but its SMs mostly wait. More work at once may gain much.",
    "compute-bound": "The GPU is busy with arithmetic. Feeding it faster gains little.",
}
TRY_LINES = "`gpuyard profile --lines -- COMMAND` names the lines at which the GPU waits."
_NEARLY_FULL = 0.95
HELD_FROM_BYTES = 100 << 20  # less than any CUDA context; an empty GPU shows a few MiB


class Diagnosis(Struct, frozen=True, kw_only=True):
    """A verdict, with sentences for people. The `lead` gives the cause, and the most to gain."""

    verdict: Verdict
    lead: str
    evidence: tuple[str, ...]
    advice: tuple[str, ...]
    notes: tuple[str, ...]


def diagnose(reading: Reading) -> Diagnosis:
    """Explain one reading, or the mean of many."""
    return diagnose_job(reading, reading.memory_used_bytes)


def diagnose_job(reading: Reading, job_bytes: float | None) -> Diagnosis:
    """The same, for a job that holds `job_bytes` of the memory in use."""
    verdict = verdict_of(reading)
    return Diagnosis(
        verdict=verdict,
        lead=_lead(reading, verdict),
        evidence=tuple(_evidence(reading, verdict)),
        advice=tuple(_advice(reading, verdict, job_bytes)),
        notes=tuple(_notes(reading, verdict)),
    )


def _width(reading: Reading) -> float | None:
    """The share of the SMs that the work covers while it runs."""
    busy = busy_share(reading)
    return min(1, reading.sm_active / busy) if busy and reading.sm_active is not None else None


def gain_without(lost_share: float) -> float:
    """The most that a job could gain, if it lost none of its time."""
    return round(1 / max(1 - lost_share, 0.01), 2)


def up_to(lost_share: float) -> str:
    """`up to 2.5× as fast`."""
    return f"up to {gain_without(lost_share):.3g}× as fast"


def lead_for_copies(idle_share: float) -> str:
    """Of a job that is transfer-bound."""
    return f"The GPU waits for copies. Without them, the job could be {up_to(idle_share)}."


def _lead(reading: Reading, verdict: Verdict) -> str:
    idle, width = 1 - (busy_share(reading) or reading.sm_active or 0), _width(reading)
    if verdict == "starved":
        return (
            f"The GPU waits for the host {percent(idle)} of the time. Without that, the job could "
            f"be {up_to(idle)}."
        )
    if verdict == "transfer-bound":
        return lead_for_copies(idle)
    if verdict == "narrow" and width:
        return (
            f"Its kernels cover {percent(width)} of the GPU, which could do up to "
            f"{gain_without(1 - width):.3g}× the work."
        )
    return _LEADS.get(verdict, "")


def _evidence(reading: Reading, verdict: Verdict) -> list[str]:
    busy = busy_share(reading)
    if reading.suspect:
        return [f"The readings are suspect: {reading.suspect}."]
    if reading.sm_active is None:
        lines = [f"SM activity is unknown: {reading.unknown.get('sm_active', 'not measured')}."]
        if busy is not None and verdict != "idle":
            lines.append(
                f"Something ran {percent(busy)} of the time. GPU-Util alone cannot tell one SM "
                "from all of them, or kernels from copies, so neither the width of the work nor "
                "a slice can be concluded."
            )
        return lines
    if busy is None:
        return [
            f"SM activity is {percent(reading.sm_active)}. Without the graphics engine's (1001) "
            "or GPU-Util, narrow work and idle time look the same."
        ]
    if verdict == "idle":
        return ["Next to nothing ran."]
    lines = [f"Kernels ran {percent(busy)} of the time"]
    lines[0] += f", on {percent(_width(reading))} of the SMs." if busy >= 0.01 else "."
    if verdict == "transfer-bound":
        rates = (("PCIe", pcie_bytes_s(reading)), ("NVLink", nvlink_bytes_s(reading)))
        lines += [f"{link} carried {format_size(rate)}/s." for link, rate in rates if rate > 1e8]
    elif verdict == "unknown":
        lines.append("DRAM activity was not measured, so it may wait for memory or for arithmetic.")
    elif reading.dram_active is not None:
        line = f"Memory bandwidth was {percent(reading.dram_active)} used"
        pipes = (
            reading.tensor_active,
            reading.fp64_active,
            reading.fp32_active,
            reading.fp16_active,
        )
        if any(pipe is not None for pipe in pipes):
            line += f", and the busiest arithmetic pipe {percent(busiest_pipe(reading))}"
        lines.append(f"{line}.")
    return lines


def _advice(reading: Reading, verdict: Verdict, job_bytes: float | None) -> list[str]:
    width = _width(reading)
    if verdict == "narrow" and width is not None:
        return _widen(reading, width, job_bytes)
    if verdict == "starved":
        if width is None or width >= NARROW_BELOW:
            return [TRY_LINES]
        launches = "The kernels are small: fuse them (torch.compile) or replay a CUDA graph."
        return [*_widen(reading, width, job_bytes), launches, TRY_LINES]
    if verdict == "transfer-bound":
        return ["Keep data on the GPU, send less of it, and overlap copies from pinned memory."]
    if verdict == "memory-bound":
        return [
            "Move fewer bytes: fuse kernels, use a narrower type, or batch so that weights are "
            "read once for more work."
        ]
    if verdict == "latency-bound":
        return [
            "The SMs hold work, but mostly wait. Give each kernel more, by a larger batch or "
            "problem, or run several copies at once on soft slices."
        ]
    if verdict == "compute-bound":
        return ["The SMs are in use. More speed needs less arithmetic or a lower precision."]
    if verdict == "idle" and (reading.memory_used_bytes or 0) >= HELD_FROM_BYTES:
        return ["Memory is held but nothing runs: free the device, or move the job to a slice."]
    return []


def _widen(reading: Reading, width: float, job_bytes: float | None) -> list[str]:
    room = ""
    used, total = reading.memory_used_bytes, reading.memory_total_bytes
    if used and total:
        room = f" {format_size(max(0, total - used))} of memory is free"
        jobs = 1 + int((total - used) // (job_bytes or used))
        room += f", enough for {jobs} such jobs." if jobs > 1 else "."
    factor = max(2, min(64, round(1 / max(width, 0.001))))
    return [
        f"Raise the batch size (try {factor}×), or run requests concurrently (streams, MPS or "
        f"MIG slices).{room}"
    ]


def _notes(reading: Reading, verdict: Verdict) -> list[str]:
    notes = []
    if causes := [why for bits, why in _THROTTLES.items() if (reading.clock_reasons or 0) & bits]:
        notes.append(f"The GPU was throttled by {' and '.join(causes)}.")
    fp32, tensor = reading.fp32_active or 0, reading.tensor_active
    if verdict == "compute-bound" and tensor is not None and tensor < 0.05 and fp32 > 0.2:
        notes.append("Tensor cores are unused: for matrix work, allow TF32 or use bf16.")
    used, total = reading.memory_used_bytes, reading.memory_total_bytes
    if used and total and used >= _NEARLY_FULL * total:
        notes.append(f"Memory is nearly full: {format_size(used)} of {format_size(total)}.")
    return notes
