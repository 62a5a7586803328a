"""Keeping a node's MIG layout at the config that its label names, in place of mig-manager.

Each pass starts from what the node and its labels show, and the agent stores nothing. So a restart
of the agent or of the API server needs no care of its own.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

from gpuyard.driver.node import Node
from gpuyard.host.files import read_text
from gpuyard.kube import cdi
from gpuyard.kube.api import ApiError, Labels, NodeApi
from gpuyard.kube.pods import CHECKPOINT, pod_name, with_pods
from gpuyard.mig.apply.change import Options, change, exclusively
from gpuyard.mig.apply.transaction import ChangePolicy, Interrupted
from gpuyard.mig.config.config_goal import config_goal
from gpuyard.mig.config.parse import read_config
from gpuyard.mig.plan.busy import read_gpus
from gpuyard.mig.plan.refusals import Blocked, blocked_by_jobs
from gpuyard.mig.plan.steps import Goal, Plan, plan
from gpuyard.model.errors import GpuyardError, NeedsReset
from gpuyard.model.gpu import Gpu, usable_devices
from gpuyard.model.tell import Tell

CONFIG = "nvidia.com/mig.config"
STATE = "nvidia.com/mig.config.state"
PAUSED = "paused-for-mig-change"
COMPONENTS = tuple(
    f"nvidia.com/gpu.deploy.{name}"
    for name in (
        "device-plugin",
        "gpu-feature-discovery",
        "dcgm-exporter",
        "dcgm",
        "nvsm",
        "client",
    )
)

RESYNC_S = 30  # to follow the config file, and changes made by other means
JOBS_POLL_S = 2
RETRY_S = 300  # after a try that paused the components for nothing
PODS_LIMIT_S = 300
_MAX_BACKOFF_S = 15


class PassResult(NamedTuple):
    """How a pass ended: the state label, and the Event's reason and message."""

    state: str
    reason: str
    message: str


class _Superseded(Exception):
    """The label changed before the first step."""


class Agent:
    """One node's agent."""

    def __init__(
        self,
        node: Node,
        api: NodeApi,
        config_file: str,
        policy: ChangePolicy,
        cdi_setup: cdi.CdiSetup,
        tell: Tell,
    ) -> None:
        self._node, self._api, self._config_file = node, api, config_file
        self._policy, self._tell = policy, tell
        self._cdi_setup = cdi_setup
        self._published: object = None
        self._reported: object = None
        self._setback: tuple[object, float, PassResult] | None = None

    def run(self) -> NoReturn:
        """Until KeyboardInterrupt or Interrupted, which leave no component paused."""
        backoff_s = 0.5
        try:
            while True:
                try:
                    self._pass()
                    backoff_s = 0.5
                except ApiError as error:
                    self._tell(f"{error}; trying again in {backoff_s:g} s")
                    time.sleep(backoff_s)
                    backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)
        finally:
            with suppress(ApiError):
                self._api.relabel(_resumed)

    def _pass(self) -> None:
        label = self._api.labels().get(CONFIG)
        try:
            outcome = self._reconcile(label)
            if outcome:
                outcome = self._with_cdi_refreshed(label, outcome)
        except _Superseded:
            return
        finally:
            self._node.release()
        state = outcome and outcome.state
        # One write, so that `success` never shows beside a paused component or a newer label.
        self._api.relabel(
            lambda now: {**_resumed(now), STATE: state if now.get(CONFIG) == label else "pending"}
        )
        if outcome:
            self._report(outcome)
        self._api.wait_for(
            lambda now: (now.get(CONFIG), now.get(STATE)) != (label, state),
            JOBS_POLL_S if state == "pending" else RESYNC_S,
        )

    def _reconcile(self, label: str | None) -> PassResult | None:
        try:
            with exclusively(self._node, self._tell):  # which first recovers from a kill
                gpus = read_gpus(self._node)
            if not label:
                return None
            config = read_config(read_text(self._config_file), self._config_file, label)
            goal = config_goal(config)
            wanted = plan(self._with_pods(gpus), goal)
            if wanted.busy:
                raise blocked_by_jobs(wanted)
        except Interrupted:
            raise
        except (GpuyardError, OSError) as error:
            return _outcome_of(label, error)
        return self._apply(label, goal, wanted) if wanted.steps else _applied(label)

    def _apply(self, label: str, goal: Goal, wanted: Plan) -> PassResult:
        attempt = (label, wanted.steps)
        if self._setback and self._setback[0] == attempt and time.monotonic() < self._setback[1]:
            return self._setback[2]
        self._node.release()
        try:
            self._api.relabel(lambda now: {**_paused(now), STATE: "pending"})
            self._report(PassResult("pending", "MigChangeStarted", f"applying {label}"))
            self._await_components(label)
            options = Options(
                policy=self._policy, tell=self._tell, claims=self._with_pods, adopts=True
            )
            change(self._node, goal, options)
        except Interrupted:
            raise
        except (GpuyardError, OSError) as error:
            outcome = _outcome_of(label, error)
            if not isinstance(error, Blocked) or error.holders:  # jobs are seen without a pause
                self._setback = (attempt, time.monotonic() + RETRY_S, outcome)
            return outcome
        return _applied(label)

    def _with_cdi_refreshed(self, label: str | None, outcome: PassResult) -> PassResult:
        """At the first pass, as the last agent may have been killed, and whenever slices differ."""
        try:
            gpus = self._node.gpus()
            devices = [(one.uuid, one.instance and one.instance.gi) for one in usable_devices(gpus)]
            if devices != self._published:
                self._node.release()
                cdi.refresh(self._node.host, gpus, self._cdi_setup)
                self._published = devices
        except (GpuyardError, OSError) as error:
            if outcome.state == "success":
                problem = f"{label} is applied, but pods cannot use it until CDI knows it: {error}"
                return PassResult("failed", "MigCdiFailed", problem)
        return outcome

    def _await_components(self, label: str) -> None:
        """Their DaemonSets select nodes by these labels, so their pods now go."""
        deadline = time.monotonic() + PODS_LIMIT_S
        while (labels := self._api.labels()).get(CONFIG) == label:
            paused = _resumed(labels).keys()
            left = [
                p for p in self._api.pods() if paused & p["spec"].get("nodeSelector", {}).keys()
            ]
            if not left:
                return
            if time.monotonic() > deadline:
                names = ", ".join(map(pod_name, left))
                raise GpuyardError(
                    f"{names} did not stop in {PODS_LIMIT_S} s. Nothing was changed."
                )
            time.sleep(1)
        raise _Superseded

    def _with_pods(self, gpus: Sequence[Gpu]) -> Sequence[Gpu]:
        single = self._api.labels().get("nvidia.com/mig.strategy") == "single"
        return with_pods(gpus, self._api.pods(), self._node.host.read(CHECKPOINT), single)

    def _report(self, outcome: PassResult) -> None:
        """Once, though a job's age in the later lines keeps changing."""
        gist = (outcome.reason, outcome.message.partition("\n")[0])
        if gist != self._reported:
            self._tell(f"{outcome.state}: {outcome.message}")
            try:
                self._api.event(outcome.reason, outcome.message, warning=outcome.state == "failed")
            except ApiError as error:
                self._tell(f"no Event was made: {error}")
            self._reported = gist


def _paused(labels: Labels) -> dict[str, str]:
    """Only what runs is paused, so resuming needs no memory of other values."""
    return {name: PAUSED for name in COMPONENTS if labels.get(name) == "true"}


def _resumed(labels: Labels) -> dict[str, str]:
    return {name: "true" for name in COMPONENTS if labels.get(name) == PAUSED}


def _applied(label: str) -> PassResult:
    return PassResult("success", "MigConfigApplied", f"{label} is applied")


def _outcome_of(label: str | None, error: Exception) -> PassResult:
    if isinstance(error, Blocked):
        return PassResult("pending", "MigChangeWaiting", f"{label} waits: {error.reason}")
    reason = "MigResetNeeded" if isinstance(error, NeedsReset) else "MigChangeFailed"
    return PassResult("failed", reason, f"{label}: {error}")
