"""Asking the kubelet which containers hold which devices. It needs the `kubelet` extra."""

import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from gpuyard.model.errors import GpuyardError

# grpc reads these as it loads. Its fork handlers would stop its threads for each child, and start
# them again in the child. `serve` forks only to run another program, so it needs none.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc
from google.protobuf import descriptor_pb2, message_factory, text_format
from google.protobuf.message import DecodeError

_TIMEOUT_S = 2.0
_OPTIONS = (
    ("grpc.default_authority", "localhost"),
    ("grpc.max_receive_message_length", 16 << 20),
    ("grpc.use_local_subchannel_pool", 1),  # or a call would wait out another's failure
)
# The fields that are read, from k8s.io/kubelet, pkg/apis/podresources/v1/api.proto.
_API = """
name: "api.proto" package: "v1" syntax: "proto3"
message_type {
  name: "ContainerDevices"
  field { number: 1 name: "resource_name" type: TYPE_STRING }
  field { number: 2 name: "device_ids" type: TYPE_STRING label: LABEL_REPEATED }
}
message_type {
  name: "ContainerResources"
  field { number: 1 name: "name" type: TYPE_STRING }
  field { number: 2 name: "devices" type_name: "ContainerDevices" label: LABEL_REPEATED }
}
message_type {
  name: "PodResources"
  field { number: 1 name: "name" type: TYPE_STRING }
  field { number: 2 name: "namespace" type: TYPE_STRING }
  field { number: 3 name: "containers" type_name: "ContainerResources" label: LABEL_REPEATED }
}
message_type {
  name: "ListPodResourcesResponse"
  field { number: 1 name: "pod_resources" type_name: "PodResources" label: LABEL_REPEATED }
}
"""
_MESSAGES = message_factory.GetMessages(
    [text_format.Parse(_API, descriptor_pb2.FileDescriptorProto())]
)


class Allocation(NamedTuple):
    """One device of a container, by its device plugin's id."""

    pod: str
    namespace: str
    container: str
    resource: str
    device_id: str


def list_allocations(path: Path) -> list[Allocation]:
    """Every device that a container holds now."""
    try:
        response = _MESSAGES["v1.ListPodResourcesResponse"].FromString(_call(path))
    except (grpc.RpcError, DecodeError) as error:
        raise GpuyardError(f"the kubelet at {path} gave no list of pods ({_why(error)})") from None
    return [
        Allocation(pod.name, pod.namespace, container.name, devices.resource_name, device_id)
        for pod in response.pod_resources
        for container in pod.containers
        for devices in container.devices
        for device_id in devices.device_ids
    ]


def _call(path: Path) -> bytes:
    """On a new channel: a kept one backs off, and would miss a kubelet that has just come back."""
    with grpc.insecure_channel(f"unix:{quote(bytes(path))}", _OPTIONS) as channel:
        response: bytes = channel.unary_unary("/v1.PodResourcesLister/List")(b"", _TIMEOUT_S)
    return response


def _why(error: Exception) -> str:
    if not isinstance(error, grpc.Call):
        return "its answer is not protobuf"
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        return "timed out"
    details: str = error.details() or "it refused"
    if error.code() is grpc.StatusCode.UNAVAILABLE:
        return details.rpartition(": ")[2]  # the system's own words come last
    return details
