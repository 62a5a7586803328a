"""A new job's side of giving way. It has its lease by now, so no background job can come back."""

import time
from collections.abc import Sequence

from gpuyard.host.host import Host
from gpuyard.host.leases import read_leases
from gpuyard.model.errors import GpuyardError
from gpuyard.model.gpu import Device
from gpuyard.model.lease import Holder
from gpuyard.run.parking.room import MOST_ANSWER_S, have_parked

_PAUSE_S = 0.02


def have_given_way(host: Host, devices: Sequence[Device], lends: bool) -> bool:
    """Wait for the background jobs on `devices`. False if one of them turns out to be unable to.

    Beside a job that `lends`, they may stay if there is room.
    """
    deadline = time.monotonic() + MOST_ANSWER_S
    seen: set[str | None] = set()
    answered: set[str | None] = set()
    while True:
        there = list(read_leases(host, with_queue=False).jobs(devices))
        if any(one.stays and one.job in seen for one in there):
            return False
        awake = [one for one in there if one.borrows and not (lends and one.job in answered)]
        if not awake:
            return True
        if (left_s := deadline - time.monotonic()) <= 0:
            raise GpuyardError(_unanswered(awake[0]))
        if seen:
            time.sleep(_PAUSE_S)  # one that is just starting or waking does not listen yet
        seen.update(one.job for one in awake)
        answered.update(one.job for one in have_parked(host, awake, left_s, b"way"))


def _unanswered(job: Holder) -> str:
    return (
        f"a background job has not given way within {MOST_ANSWER_S:.0f} s: {job}\n"
        "Try again, or have its owner or root end it with `gpuyard queue cancel`."
    )
