"""A gRPC server with the kubelet's PodResourcesLister, by grpcio and protobuf.

The messages have the field numbers and types of k8s.io/kubelet, pkg/apis/podresources/v1.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

Field = descriptor_pb2.FieldDescriptorProto
LAYOUT = {  # a * marks a repeated field
    "ListPodResourcesResponse": "*pod_resources:1:PodResources",
    "PodResources": "name:1:string namespace:2:string *containers:3:ContainerResources "
    "*cpu_ids:4:int64 *memory:5:ContainerMemory",
    "ContainerResources": "name:1:string *devices:2:ContainerDevices *cpu_ids:3:int64 "
    "*memory:4:ContainerMemory *dynamic_resources:5:DynamicResource",
    "ContainerDevices": "resource_name:1:string *device_ids:2:string topology:3:TopologyInfo",
    "ContainerMemory": "memory_type:1:string size:2:uint64 topology:3:TopologyInfo",
    "TopologyInfo": "*nodes:1:NUMANode",
    "NUMANode": "ID:1:int64",
    "DynamicResource": "claim_name:2:string claim_namespace:3:string",
}


def _response_type():
    file = descriptor_pb2.FileDescriptorProto(name="api.proto", package="v1", syntax="proto3")
    for message_name, fields in LAYOUT.items():
        message = file.message_type.add(name=message_name)
        for name, number, kind in (field.split(":") for field in fields.split()):
            label = Field.LABEL_REPEATED if name[0] == "*" else Field.LABEL_OPTIONAL
            field = message.field.add(name=name.lstrip("*"), number=int(number), label=label)
            if kind in LAYOUT:
                field.type, field.type_name = Field.TYPE_MESSAGE, f".v1.{kind}"
            else:
                field.type = getattr(Field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(
        pool.FindMessageTypeByName("v1.ListPodResourcesResponse")
    )


Response = _response_type()


def pod(name, *device_ids, resource="nvidia.com/gpu"):
    near = {"nodes": [{"ID": 1}]}
    container = {
        "name": "main",
        "devices": [{"resource_name": resource, "device_ids": [*device_ids], "topology": near}],
        "cpu_ids": [2, 300],
        "memory": [{"memory_type": "memory", "size": 1 << 40}],
    }
    return {"name": name, "namespace": "lab", "containers": [{"name": "sidecar"}, container]}


@contextmanager
def kubelet(path, pods):
    """It lists `pods` as they are at each call. With None among them, it refuses."""

    def list_pods(request, context):
        assert request == b""
        if None in pods:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit")
        return json_format.ParseDict({"pod_resources": pods}, Response()).SerializeToString()

    methods = {"List": grpc.unary_unary_rpc_method_handler(list_pods)}
    handler = grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)
    server = grpc.server(ThreadPoolExecutor(2), handlers=[handler])
    server.add_insecure_port(f"unix:{path}")
    server.start()
    try:
        yield
    finally:
        server.stop(0).wait()
