"""`mig apply --drain`: keep new jobs off what will go, and change each GPU once it is free."""

import os
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from gpuyard.driver.node import Node
from gpuyard.host import leases
from gpuyard.host.gpu_clients import blockers
from gpuyard.host.process_tree import jobs_in
from gpuyard.host.signals import signals_as_interrupts
from gpuyard.mig.apply.change import POLL_S, Options, change, exclusively, require_sound
from gpuyard.mig.apply.transaction import unfailing
from gpuyard.mig.plan.busy import read_gpus
from gpuyard.mig.plan.refusals import Blocked, ClientsByGpu, blocked_by_holders, blocked_by_jobs
from gpuyard.mig.plan.steps import Goal, GpuPlan, Plan, plan
from gpuyard.model.errors import GpuyardError, NeedsReset
from gpuyard.model.gpu import Device, Gpu
from gpuyard.model.layout import Layout, name_gpus
from gpuyard.model.lease import WaitRequest


def drain(node: Node, goal: Goal, options: Options) -> Plan:
    """Bring the node to `goal`, GPU by GPU. The result is what ran.

    Each GPU's change is whole or undone. Those that are done stay so, however the drain ends.
    """
    require_sound(node, goal)
    under_way = _Drain(node, goal, options)
    whole = under_way.remaining()
    if not options.policy.ignore_leases:
        _refuse_waiting_on_own_job(node, whole)
    node.release()
    options.review(whole)
    with (
        signals_as_interrupts(),
        under_way.telling_what_stands(),
        leases.ticket(node.host, WaitRequest(uid=os.getuid(), drain=True)) as ticket,
    ):
        under_way.finish(ticket, time.monotonic() + options.wait_s)
    return Plan(tuple(part for _, part in sorted(under_way.done.items())))


def _refuse_waiting_on_own_job(node: Node, whole: Plan) -> None:
    held, own = leases.read_leases(node.host), jobs_in(os.environ)
    for device in whole.busy:
        if any(holder.job in own for holder in held.holders(device)):
            raise GpuyardError(
                f"this command is part of the job that holds device {device.label}, so no wait "
                "could end. Nothing was changed. Run it outside `gpuyard run`."
            )


def _to_keep_clear(parts: Sequence[GpuPlan]) -> list[Device]:
    """What will go, and the free room of each GPU, in which `run --create` would carve."""
    return [device for part in parts for device in (Device(part.gpu), *part.lost)]


class _Drain:
    def __init__(self, node: Node, goal: Goal, options: Options) -> None:
        self.done: dict[int, GpuPlan] = {}
        self._node, self._goal, self._tell = node, goal, unfailing(options.tell)
        self._options = replace(options, wait_s=0, review=lambda _: None)
        self._monitors: ClientsByGpu = {}  # that have kept a GPU's mode from changing
        self._pending: list[NeedsReset] = []
        self._left_pending: set[int] = set()

    def remaining(self) -> Plan:
        with exclusively(self._node, self._tell):
            gpus = read_gpus(self._node, self._options.policy.ignore_leases)
            whole = plan(self._options.claims(gpus), self._goal)
        over = self.done.keys() | self._left_pending
        return Plan(tuple(part for part in whole.gpus if part.gpu.index not in over))

    def finish(self, ticket: leases.Ticket, deadline: float) -> None:
        said = None
        while (left := self.remaining()).gpus:
            changing = [part.gpu.index for part in left.changed]
            if changing:
                ticket.want(_to_keep_clear(left.changed), f"to drain {name_gpus(changing)}")
            self._monitors = self._still_open(left)
            ready = [p for p in left.gpus if not p.busy and p.gpu.index not in self._monitors]
            blocked = None
            if not changing or any(part.steps for part in ready):
                blocked = self._change({part.gpu.index for part in ready})
                if blocked is None:
                    continue
            self._node.release()
            reason = self._in_the_way(left) or (blocked.reason if blocked else "")
            if time.monotonic() >= deadline:
                raise GpuyardError(f"{reason}\nThe wait ran out.")
            if (news := (changing, sorted(self._monitors))) != said:
                self._tell(f"draining: {reason}")
                said = news
            time.sleep(POLL_S)
        if self._pending:
            raise NeedsReset("\n".join(map(str, self._pending)))

    def _in_the_way(self, left: Plan) -> str:
        reasons = [blocked_by_jobs(left).reason] if left.busy else []
        if self._monitors:
            reasons.append(blocked_by_holders(self._monitors).reason)
            reasons.append("Stop them, or repeat the command with --stop-services.")
        return "\n".join(reasons)

    @contextmanager
    def telling_what_stands(self) -> Iterator[None]:
        try:
            yield
        except NeedsReset:
            raise
        except GpuyardError as error:
            raise GpuyardError(f"{error}\n{self._what_stands()}") from None
        except KeyboardInterrupt:
            self._tell(self._what_stands())
            raise

    def _what_stands(self) -> str:
        changed = sorted(index for index, part in self.done.items() if part.steps)
        if not changed:
            return "The drain has ended, and jobs may start again."
        return (
            f"The drain has ended. Before that it changed {name_gpus(changed)}, and that stays. "
            "Repeat the command for the rest."
        )

    def _still_open(self, left: Plan) -> ClientsByGpu:
        """A try for a mode stops services and pauses monitors, so it waits for these to go."""
        tried = [gpu for gpu in left.flipped if gpu.index in self._monitors]
        return {
            index: same
            for index, holders in blockers(self._node.host, tried).items()
            if (same := [one for one in holders if one in self._monitors[index]])
        }

    def _change(self, indices: Collection[int]) -> Blocked | None:
        """The result says what was in the way after all."""

        def theirs(gpus: Sequence[Gpu]) -> dict[int, Layout]:
            return {index: layout for index, layout in self._goal(gpus).items() if index in indices}

        try:
            ran = change(self._node, theirs, self._options)
        except Blocked as blocked:
            self._monitors = {**self._monitors, **blocked.holders}
            return blocked
        except NeedsReset as error:
            self._pending.append(error)
            self._left_pending.update(indices)
            return None
        self.done |= {part.gpu.index: part for part in ran.gpus}
        if ran.changed:
            self._tell(f"changed {name_gpus([part.gpu.index for part in ran.changed])}")
        return None
