"""Why a change cannot go ahead, or is not finished: the errors, with what to do."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuyard.driver.mig import Activation
from gpuyard.host.services import MONITORS
from gpuyard.mig.plan.busy import ParkedProcess, describe_busy, describe_process, only_leased
from gpuyard.mig.plan.steps import GpuPlan, Plan
from gpuyard.model.errors import GpuyardError, NeedsReset
from gpuyard.model.gpu import Gpu, Process
from gpuyard.model.layout import format_counts, name_gpus

ClientsByGpu = Mapping[int, Sequence[Process]]


class Pending(NamedTuple):
    """A GPU whose mode waits for a reset, and what the driver gave as the reason."""

    gpu: Gpu
    activation: Activation | None


class Blocked(GpuyardError):
    """Jobs or monitors are in the way, and nothing was changed. `holders` are the monitors."""

    def __init__(self, reason: str, advice: str, holders: ClientsByGpu | None = None) -> None:
        super().__init__(f"{reason}\nNothing was changed. {advice}")
        self.reason = reason
        self.holders = holders or {}


def blocked_by_jobs(plan: Plan) -> Blocked:
    """For a plan that would take a device from a job."""
    lines = []
    for part in plan.gpus:
        if not part.busy:
            continue
        lines.append(f"GPU {part.gpu.index} cannot {_aim(part)}:")
        lines += [f"  {line}" for line in describe_busy(part.busy)]
    leases = ", or --ignore-leases to go ahead" if only_leased(plan.busy) else ""
    advice = f"Add --wait to apply once the jobs end{leases}."
    if any(isinstance(p, ParkedProcess) for device in plan.busy for p in device.processes or ()):
        advice += " A parked job may rest for days; `gpuyard queue cancel` ends it."
    return Blocked("\n".join(lines), advice)


def blocked_by_holders(holders: ClientsByGpu) -> Blocked:
    """For a mode change on GPUs that others have open."""
    reason = f"a mode change resets {name_gpus(sorted(holders))}, which others have open:"
    units = {one.unit for every in holders.values() for one in every}
    advice = "Stop them, or add --wait to go ahead once they let go."
    if None not in units:
        flags = ["--stop-services"] if units & set(MONITORS) else []
        flags += sorted(f"--stop-service {unit}" for unit in units - set(MONITORS))
        advice = f"Add {' '.join(flags)} to stop them for the change and start them again."
    advice += "\nWith --leave-pending, the mode is set for the next reset or reboot."
    return Blocked("\n".join([reason, *describe_holders(holders)]), advice, holders)


def left_pending(pending: Sequence[Pending], holders: ClientsByGpu, drm: bool) -> NeedsReset:
    """For modes that the driver accepted and could not activate."""
    indices = [one.gpu.index for one in pending]
    lines = [f"the MIG mode of {name_gpus(indices)} is pending: it takes effect at the next reset."]
    reasons = dict.fromkeys(one.activation for one in pending if one.activation)
    lines += [f"The driver says: {reason.value}." for reason in reasons]
    if holders:
        lines += ["These have it open:", *describe_holders(holders)]
    if Activation.NO_RESET in reasons:
        lines.append("Reboot the machine. Then repeat the gpuyard command.")
    else:
        lines.append(pending_fix(indices, bool(holders), drm))
    return NeedsReset("\n".join(lines))


def pending_fix(indices: Sequence[int], held: bool, drm: bool) -> str:
    """How to make a pending mode current. `drm` says that the display module is loaded."""
    steps = ["stop what holds it"] if held else []
    if drm:
        steps.append("unload the display module, which holds every GPU (`modprobe -r nvidia_drm`)")
    steps.append(f"run `nvidia-smi --gpu-reset -i {','.join(map(str, indices))}`")
    fix = ", then ".join(steps)
    return (
        f"{fix[0].upper()}{fix[1:]}, or reboot, as a virtual machine must. Then repeat the "
        "gpuyard command."
    )


def describe_holders(holders: ClientsByGpu) -> list[str]:
    """A line for each process, with the GPUs that it has open."""
    opened: dict[Process, list[int]] = {}
    for index in sorted(holders):
        for process in holders[index]:
            opened.setdefault(process, []).append(index)
    return [f"  {name_gpus(gpus)}: {describe_process(process)}" for process, gpus in opened.items()]


def _aim(part: GpuPlan) -> str:
    if part.flips_mode:
        return f"turn MIG {'on' if part.after.enabled else 'off'}"
    if not (devices := part.after.devices):
        return "be emptied"
    return f"become {format_counts(devices.items())}"
