"""The fields of XLA's `HloModuleProto` that the pass and `explain` use.

Protobuf keeps all others unchanged.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.unknown_fields import UnknownFieldSet

Message = Any

# Each field is its name, its number and its type; "*" marks a repeated one.
_SCHEMA = {
    "Module": """name 1 string, computations 3 *Computation, signature 4 Signature,
        entry_computation_id 6 int64, schedule 7 Schedule, donations 8 bytes,
        stack_frames 17 bytes, frontend_attributes 19 Attributes""",
    "Signature": "parameters 1 *Shape, result 2 Shape",
    "Schedule": "entries 1 *ScheduleEntry",
    "ScheduleEntry": "computation_id 1 int64, sequence 2 Group",
    "StackFrames": """files 1 *string, functions 2 *string, locations 3 *Location,
        frames 4 *Frame""",
    "Location": "file 1 int64, function 2 int64, line 3 int64",
    "Frame": "location 1 int64, parent 2 int64",
    "Metadata": "op_name 2 string, frame 15 int64, scheduling_name 16 string",
    "Donations": "entries 1 *Donation",
    "Donation": "output_index 1 *int64, parameter 2 int64",
    "Attributes": "entries 1 *Entry",
    "Entry": "key 1 bytes, value 2 bytes",
    "Computation": """instructions 2 *Instruction, program_shape 4 bytes, id 5 int64,
        root_id 6 int64, is_fusion 7 bool""",
    "Instruction": """name 1 string, opcode 2 string, shape 3 Shape, metadata 7 bytes,
        parameter_number 9 int64, tuple_index 13 int64, dimensions 14 *int64, channel_id 26 int64,
        convolution 16 Convolution, dot 30 Dot, precision 51 Precision,
        slices 17 *Slice, custom_call_target 28 string, id 35 int64, operand_ids 36 *int64,
        control_predecessor_ids 37 *int64, called_computation_ids 38 *int64, sharding 40 bytes,
        backend_config 43 bytes, is_host_transfer 47 bool, replica_groups 49 *Group,
        source_target_pairs 52 *Pair, parameter_replication 61 bytes,
        custom_call_has_side_effect 65 bool, frontend_attributes 68 Attributes,
        use_global_device_ids 71 bool, output_operand_aliasing 74 *Alias,
        custom_call_api_version 77 int64, statistics 82 bytes, listed_groups 87 ListedGroups,
        original_value 88 bytes, iota_groups 92 IotaGroups, mesh_groups 93 MeshGroups""",
    "Shape": """element_type 2 int64, dimensions 3 *int64, tuple_shapes 4 *Shape, layout 5 Layout,
        is_dynamic_dimension 6 *bool""",
    "Layout": """minor_to_major 1 *int64, tiles 6 *bytes, element_size_in_bits 7 int64,
        memory_space 8 int64, tail_padding 16 int64""",
    "Alias": "output_shape_index 1 *int64, operand_index 2 int64",
    "Convolution": "kernel_output_feature 4 int64",
    "Dot": "lhs_contracting 1 *int64",
    "Precision": "operands 1 *int64",
    "Slice": "start 1 int64, stride 3 int64",
    "Pair": "source 1 int64, target 2 int64",
    "Group": "ids 1 *int64",
    "ListedGroups": "groups 1 *Group",
    "IotaGroups": "size 2 int64, reshape 3 *int64, transpose 4 *int64",
    "MeshGroups": "mesh 1 Mesh, axes 2 *AxisReference",
    "Mesh": "axes 1 *Axis, device_ids 2 *int64, iota 3 Iota",
    "Axis": "size 2 int64",
    "Iota": "reshape 1 *int64, transpose 2 *int64",
    "AxisReference": "index 1 int64, part 2 SubAxis",
    "SubAxis": "pre_size 1 int64, size 2 int64",
}


def _message_classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="hlo")
    Field = descriptor_pb2.FieldDescriptorProto
    for message, fields in _SCHEMA.items():
        add = file.message_type.add(name=message).field.add
        for name, number, kind in map(str.split, fields.split(",")):
            label = Field.LABEL_REPEATED if kind.startswith("*") else Field.LABEL_OPTIONAL
            field, kind = add(name=name, number=int(number), label=label), kind.lstrip("*")
            if kind in _SCHEMA:
                field.type, field.type_name = Field.TYPE_MESSAGE, kind
            else:
                field.type = Field.Type.Value(f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _message_classes()
Module, Shape = _CLASSES["Module"], _CLASSES["Shape"]
Metadata, StackFrames = _CLASSES["Metadata"], _CLASSES["StackFrames"]
Donations = _CLASSES["Donations"]

TYPED_FFI = 4
_S32, _TUPLE, _TOKEN = 4, 13, 17
# XLA widens the collectives of all narrower types to one of these before the pass sees them.
_DTYPES = {
    **dict(enumerate(["bool", "int8", "int16", "int32", "int64"], 1)),
    **dict(enumerate(["uint8", "uint16", "uint32", "uint64", "float16", "float32", "float64"], 6)),
    15: "complex64",
    16: "bfloat16",
    18: "complex128",
}
_NARROW_DTYPES = {
    **dict(enumerate(["float8_e5m2", "float8_e4m3fn", "int4", "uint4", "float8_e4m3b11fnuz"], 19)),
    **dict(enumerate(["float8_e5m2fnuz", "float8_e4m3fnuz", "int2", "uint2", "float8_e4m3"], 24)),
    **dict(enumerate(["float8_e3m4", "int1", "uint1", "float4_e2m1fn", "float8_e8m0fnu"], 29)),
    **dict(enumerate(["float6_e3m2fn", "float6_e2m3fn", "float8_e5m3fnu"], 35)),
}

SCALAR = Shape(element_type=_S32, layout={})


def tuple_of(shapes: list[Message]) -> Message:
    return Shape(element_type=_TUPLE, tuple_shapes=shapes)


def is_tuple(shape: Message) -> bool:
    return shape.element_type == _TUPLE


def parts(shape: Message) -> list[Message]:
    """The elements of a tuple, or else the shape alone."""
    return list(shape.tuple_shapes) if is_tuple(shape) else [shape]


def is_dense(shape: Message) -> bool:
    """Whether it is an array of a known dtype and fixed size, with no padding or packing."""
    layout = shape.layout
    return (
        shape.element_type in _DTYPES
        and not any(shape.is_dynamic_dimension)
        and len(layout.minor_to_major) == len(shape.dimensions)
        and not (layout.tiles or layout.element_size_in_bits or layout.tail_padding > 1)
        and not (UnknownFieldSet(shape) or UnknownFieldSet(layout))
    )


def is_understood(instruction: Message) -> bool:
    """Whether all its fields are known here. A new one might change what it computes."""
    return not UnknownFieldSet(instruction)


def set_groups(collective: Message, groups: list[list[int]]) -> None:
    for notation in ("replica_groups", "listed_groups", "iota_groups", "mesh_groups"):
        collective.ClearField(notation)
    stated = {"groups": [{"ids": group} for group in groups]}
    collective.MergeFrom(type(collective)(listed_groups=stated, use_global_device_ids=True))


def remove(messages: Message, is_unused: Callable[[Message], bool]) -> None:
    for index in reversed(range(len(messages))):
        if is_unused(messages[index]):
            del messages[index]


def names_memory_space(signature: Message) -> bool:
    shapes = [*signature.parameters, signature.result]
    return any(array.layout.memory_space for shape in shapes for array in arrays(shape))


def program_name(module: Message) -> str:
    name = module.name.removeprefix("jit_")
    return "a pmap step" if name == "_fun" else name  # JAX's one name for every function there.


def arrays(shape: Message) -> list[Message]:
    """The arrays in a shape, through all its tuples. Tokens are left out."""
    if is_tuple(shape):
        return [array for part in shape.tuple_shapes for array in arrays(part)]
    return [] if shape.element_type == _TOKEN else [shape]


def dtype(shape: Message) -> np.dtype:
    return jnp.dtype(_DTYPES.get(shape.element_type) or _NARROW_DTYPES[shape.element_type])


def size(shape: Message) -> int:
    return math.prod(shape.dimensions)


def byte_size(shape: Message) -> int:
    bits = shape.layout.element_size_in_bits or 8 * dtype(shape).itemsize
    return -(-size(shape) * bits // 8)


def memory_order(shape: Message, keep: int | None = None) -> list[int]:
    """The axes from outermost to innermost. Those of length 1 are left out, except for `keep`."""
    axes = reversed(shape.layout.minor_to_major)
    return [axis for axis in axes if shape.dimensions[axis] != 1 or axis == keep]
