"""Measure what a job uses, fit it to a MIG slice, partition safely, and run it.

The names in `__all__` are the public API. They are loaded at first use, so that the command
line does not pay for them.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpuyard.api import Packing, Placement, apply, fit, map_ranks, plan, record, report, sample
    from gpuyard.backend import open_node
    from gpuyard.driver.node import Node
    from gpuyard.metrics.sampler import Observation, Sample
    from gpuyard.mig.plan.refusals import Blocked
    from gpuyard.mig.plan.steps import GpuPlan, Plan, Step
    from gpuyard.model.errors import BadInput, GpuyardError, NeedsReset, NoDriver, ReadOnly
    from gpuyard.model.gpu import ComputeInstance, Device, Gpu, Instance, MigMode, Process
    from gpuyard.model.health import Xid
    from gpuyard.model.layout import Compute, Layout, Slice
    from gpuyard.model.profile import ComputeProfile, Profile
    from gpuyard.model.reading import Reading
    from gpuyard.mpi.mapping import Score
    from gpuyard.profile.advice import Diagnosis, diagnose
    from gpuyard.profile.analysis import DeviceReport, Report
    from gpuyard.profile.in_process import Recording
    from gpuyard.profile.lines.stalls import Kernel, Stall
    from gpuyard.profile.phases import Phase
    from gpuyard.profile.recording.records import Throughput, Trial
    from gpuyard.profile.slice_fit import SliceFit
    from gpuyard.profile.verdict import Verdict

__version__ = "0.1.0"

__all__ = [
    "BadInput",
    "Blocked",
    "Compute",
    "ComputeInstance",
    "ComputeProfile",
    "Device",
    "DeviceReport",
    "Diagnosis",
    "Gpu",
    "GpuPlan",
    "GpuyardError",
    "Instance",
    "Kernel",
    "Layout",
    "MigMode",
    "NeedsReset",
    "NoDriver",
    "Node",
    "Observation",
    "Packing",
    "Phase",
    "Placement",
    "Plan",
    "Process",
    "Profile",
    "ReadOnly",
    "Reading",
    "Recording",
    "Report",
    "Sample",
    "Score",
    "Slice",
    "SliceFit",
    "Stall",
    "Step",
    "Throughput",
    "Trial",
    "Verdict",
    "Xid",
    "apply",
    "diagnose",
    "fit",
    "map_ranks",
    "open_node",
    "plan",
    "record",
    "report",
    "sample",
]

_HOMES = {
    "backend": ("open_node",),
    "driver.node": ("Node",),
    "metrics.sampler": ("Observation", "Sample"),
    "mig.plan.refusals": ("Blocked",),
    "mig.plan.steps": ("GpuPlan", "Plan", "Step"),
    "model.errors": ("BadInput", "GpuyardError", "NeedsReset", "NoDriver", "ReadOnly"),
    "model.gpu": ("ComputeInstance", "Device", "Gpu", "Instance", "MigMode", "Process"),
    "model.health": ("Xid",),
    "model.layout": ("Compute", "Layout", "Slice"),
    "model.profile": ("ComputeProfile", "Profile"),
    "model.reading": ("Reading",),
    "mpi.mapping": ("Score",),
    "profile.advice": ("Diagnosis", "diagnose"),
    "profile.analysis": ("DeviceReport", "Report"),
    "profile.in_process": ("Recording",),
    "profile.lines.stalls": ("Kernel", "Stall"),
    "profile.phases": ("Phase",),
    "profile.recording.records": ("Throughput", "Trial"),
    "profile.slice_fit": ("SliceFit",),
    "profile.verdict": ("Verdict",),
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'gpuyard' has no attribute {name!r}")
    home = next((home for home, names in _HOMES.items() if name in names), "api")
    return getattr(import_module(f"gpuyard.{home}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
