"""The services and message classes of our .proto files, from the descriptors that ``make protos`` writes.

They live in a private pool, because Triton's and KServe's packages put the same names in the default one.
"""

from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

_POOL = descriptor_pool.DescriptorPool()
_TEXT = resources.files(__package__).joinpath("descriptors.json").read_text()
for _file in json_format.Parse(_TEXT, descriptor_pb2.FileDescriptorSet()).file:
    _POOL.Add(_file)

INFERENCE = _POOL.FindServiceByName("inference.GRPCInferenceService")
HEALTH = _POOL.FindServiceByName("grpc.health.v1.Health")

Message = Any  # the classes are made at run time


def request_class(method: Any) -> Any:
    return message_factory.GetMessageClass(method.input_type)


def response_class(method: Any) -> Any:
    return message_factory.GetMessageClass(method.output_type)


def read_parameters(parameters: Message) -> dict[str, Any]:
    """A map of parameters as plain values. One with no value set is None."""
    return {
        name: getattr(value, choice) if (choice := value.WhichOneof("parameter_choice")) else None
        for name, value in parameters.items()
    }
