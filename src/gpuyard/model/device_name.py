"""The one parser of every way to name a device."""

import re
from collections.abc import Iterator, Sequence

from gpuyard.model.errors import BadInput
from gpuyard.model.gpu import Device, Gpu

_PCI = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}):([0-9a-f]{2})\.([0-7])")
_FORMS = re.compile(r"\d+|\d+:\d+|\d+/\d+(/\d+)?|(gpu|mig)-[0-9a-z/-]+")


def find_device(text: str, gpus: Sequence[Gpu]) -> Device:
    """The device named `0`, `0:3`, `0/4`, `0/4/0`, `GPU-…`, `MIG-…`, `MIG-GPU-…/4/0` or by bus id.

    As in CUDA, a UUID may be cut short while it stays unique.
    """
    name = _bus_id(text) or text.strip().lower()
    if not (_PCI.fullmatch(name) or _FORMS.fullmatch(name)):
        raise BadInput(
            f"{text!r} is not a device name. Use 0, 0:3 (GPU:MIG index), 0/4/0 "
            "(GPU/instance/compute instance), a GPU- or MIG- UUID, or a PCI bus id."
        )
    found = [device for device in _everything(gpus) if _answers_to(device, name)]
    if len(found) > 1:
        raise BadInput(f"{text!r} matches several devices. Give more of the UUID.")
    if not found:
        raise BadInput(f"this node has no device {text!r}. `gpuyard mig list` shows what it has.")
    return found[0]


def find_devices(text: str, gpus: Sequence[Gpu]) -> tuple[Device, ...]:
    """The devices of a comma-separated list, in its order, each once."""
    found = (find_device(part, gpus) for part in text.split(","))
    return tuple({device.label: device for device in found}.values())


def find_gpus(text: str | None, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    """The whole GPUs of a comma-separated list; all of them for None or `all`."""
    if text is None or text.strip().lower() == "all":
        return tuple(gpus)
    devices = find_devices(text, gpus)
    for device in devices:
        if device.instance:
            raise BadInput(f"{device.label} is a MIG slice. Name its GPU, {device.gpu.index}.")
    return tuple(device.gpu for device in devices)


def _bus_id(text: str) -> str | None:
    match = _PCI.fullmatch(text.strip().lower())
    return match and f"{int(match[1] or '0', 16):08x}:{match[2]}:{match[3]}.{match[4]}"


def _everything(gpus: Sequence[Gpu]) -> Iterator[Device]:
    for gpu in gpus:
        yield Device(gpu)
        for instance in gpu.instances:
            yield Device(gpu, instance)
            yield from (Device(gpu, instance, compute) for compute in instance.computes)


def _answers_to(device: Device, name: str) -> bool:
    names = {device.label}
    if device.instance is None:
        names.add(_bus_id(device.gpu.pci_bus_id or "") or "")
    elif device.compute:
        ids = f"{device.instance.gi}/{device.compute.ci}"
        names |= {f"{device.gpu.index}/{ids}", f"mig-{device.gpu.uuid}/{ids}".lower()}
    return name in names or (device.uuid or "").lower().startswith(name)
