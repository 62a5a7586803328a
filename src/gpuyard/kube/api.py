"""The agent's few calls to the Kubernetes API, all about one node."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from gpuyard.host.extras import install_command
from gpuyard.model.errors import BadInput

Labels = Mapping[str, str]

_REQUEST_S = 15
_EVENT_CHARACTERS = 1024


class ApiError(Exception):
    """The API server is out of reach, or refuses. Never a reason to call a config failed."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class NodeApi:
    """Objects are plain JSON values: the client's classes differ between its releases."""

    def __init__(self, name: str, kubeconfig: str | None) -> None:
        try:
            client, config = (import_module(f"kubernetes.{part}") for part in ("client", "config"))
        except ImportError:
            raise BadInput(
                "the agent needs the kube extra, which is not installed. Add it with:\n"
                f"  {install_command('kube')}"
            ) from None
        settings = client.Configuration()
        try:
            if kubeconfig:
                config.load_kube_config(kubeconfig, client_configuration=settings)
            else:
                config.load_incluster_config(client_configuration=settings)
        except Exception as error:  # the loaders let YAML's and the file system's errors through
            raise BadInput(
                f"cannot find the cluster: {error}\nRun this in a pod, or give --kubeconfig."
            ) from None
        settings.retries = 0  # the agent's own loop tries again
        self.name = name
        self._core: Any = client.CoreV1Api(client.ApiClient(settings))
        self._uid = ""

    def labels(self) -> Labels:
        """The node's labels now."""
        return self._metadata().get("labels") or {}

    def relabel(self, changes: Callable[[Labels], Mapping[str, str | None]]) -> None:
        """Set what `changes` makes of the labels, with no other write in between. None removes."""
        while True:
            metadata = self._metadata()
            labels = metadata.get("labels") or {}
            changed = {k: v for k, v in changes(labels).items() if labels.get(k) != v}
            patch = {
                "metadata": {"resourceVersion": metadata["resourceVersion"], "labels": changed}
            }
            try:
                if changed:
                    self._call(self._core.patch_node, self.name, patch)
                return
            except ApiError as error:
                if error.status != 409:
                    raise

    def wait_for(self, condition: Callable[[Labels], bool], seconds: int) -> None:
        """Return when the labels meet `condition`, or when the watch ends.

        A watch with no resource version starts from the present, so none is ever too old.
        """
        with _translated():
            response = self._core.list_node(
                field_selector=f"metadata.name={self.name}",
                watch=True,
                timeout_seconds=seconds,
                _preload_content=False,
                _request_timeout=seconds + _REQUEST_S,
            )
            try:
                for line in _checked(response):
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        raise ApiError(f"the watch ended: {event['object'].get('message')}")
                    if condition(event["object"]["metadata"].get("labels") or {}):
                        return
            finally:
                response.close()

    def pods(self) -> list[dict[str, Any]]:
        """The node's pods that have not ended."""
        selector = f"spec.nodeName={self.name},status.phase!=Succeeded,status.phase!=Failed"
        pods = self._call(self._core.list_pod_for_all_namespaces, field_selector=selector)
        return list(pods["items"] or [])

    def event(self, reason: str, message: str, warning: bool = False) -> None:
        """An Event, as `kubectl describe node` shows them."""
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        body = {
            "metadata": {"generateName": f"{self.name}."},
            "involvedObject": {
                "apiVersion": "v1",
                "kind": "Node",
                "name": self.name,
                "uid": self._uid,
            },
            "reason": reason,
            "message": message[:_EVENT_CHARACTERS],
            "type": "Warning" if warning else "Normal",
            "source": {"component": "gpuyard", "host": self.name},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        self._call(self._core.create_namespaced_event, "default", body)

    def _metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = self._call(self._core.read_node, self.name)["metadata"]
        self._uid = metadata["uid"]
        return metadata

    def _call(self, call: Callable[..., Any], *args: object, **more: object) -> Any:
        with _translated():
            response = call(*args, **more, _preload_content=False, _request_timeout=_REQUEST_S)
            return json.loads(_checked(response).data)


def _checked(response: Any) -> Any:
    if response.status >= 400:
        raise ApiError(_refusal(response.data), response.status)
    return response


def _refusal(body: bytes | str | None) -> str:
    try:
        return f"the API server refuses: {json.loads(body or '')['message']}"
    except (ValueError, KeyError, TypeError):
        return f"the API server refuses: {body!r}"


@contextmanager
def _translated() -> Iterator[None]:
    from kubernetes.client.exceptions import ApiException
    from urllib3.exceptions import HTTPError

    try:
        yield
    except ApiException as error:
        raise ApiError(_refusal(error.body or error.reason), error.status) from None
    except (HTTPError, OSError, json.JSONDecodeError) as error:
        raise ApiError(f"the API server is out of reach: {error}") from None
