from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DebugEvent(_message.Message):
    __slots__ = ("wall_time", "metadata", "source", "frame", "op", "graph", "execution", "trace", "device")
    WALL_TIME_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FRAME_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    wall_time: float
    metadata: Metadata
    source: Source
    frame: StackFrame
    op: OpCreation
    graph: Graph
    execution: Execution
    trace: Trace
    device: Device
    def __init__(self, wall_time: _Optional[float] = ..., metadata: _Optional[_Union[Metadata, _Mapping]] = ..., source: _Optional[_Union[Source, _Mapping]] = ..., frame: _Optional[_Union[StackFrame, _Mapping]] = ..., op: _Optional[_Union[OpCreation, _Mapping]] = ..., graph: _Optional[_Union[Graph, _Mapping]] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ..., trace: _Optional[_Union[Trace, _Mapping]] = ..., device: _Optional[_Union[Device, _Mapping]] = ...) -> None: ...

class Metadata(_message.Message):
    __slots__ = ("run_id",)
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    def __init__(self, run_id: _Optional[str] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("path", "host", "lines")
    PATH_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    LINES_FIELD_NUMBER: _ClassVar[int]
    path: str
    host: str
    lines: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, path: _Optional[str] = ..., host: _Optional[str] = ..., lines: _Optional[_Iterable[str]] = ...) -> None: ...

class StackFrame(_message.Message):
    __slots__ = ("id", "place")
    class Place(_message.Message):
        __slots__ = ("file_index", "line", "function")
        FILE_INDEX_FIELD_NUMBER: _ClassVar[int]
        LINE_FIELD_NUMBER: _ClassVar[int]
        FUNCTION_FIELD_NUMBER: _ClassVar[int]
        file_index: int
        line: int
        function: str
        def __init__(self, file_index: _Optional[int] = ..., line: _Optional[int] = ..., function: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    PLACE_FIELD_NUMBER: _ClassVar[int]
    id: str
    place: StackFrame.Place
    def __init__(self, id: _Optional[str] = ..., place: _Optional[_Union[StackFrame.Place, _Mapping]] = ...) -> None: ...

class Stack(_message.Message):
    __slots__ = ("frame_ids",)
    FRAME_IDS_FIELD_NUMBER: _ClassVar[int]
    frame_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, frame_ids: _Optional[_Iterable[str]] = ...) -> None: ...

class OpCreation(_message.Message):
    __slots__ = ("op", "name", "graph_id", "device", "inputs", "output_count", "stack")
    OP_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    GRAPH_ID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_COUNT_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    op: str
    name: str
    graph_id: str
    device: str
    inputs: _containers.RepeatedScalarFieldContainer[str]
    output_count: int
    stack: bytes
    def __init__(self, op: _Optional[str] = ..., name: _Optional[str] = ..., graph_id: _Optional[str] = ..., device: _Optional[str] = ..., inputs: _Optional[_Iterable[str]] = ..., output_count: _Optional[int] = ..., stack: _Optional[bytes] = ...) -> None: ...

class Graph(_message.Message):
    __slots__ = ("id", "name", "outer_id")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OUTER_ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    outer_id: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., outer_id: _Optional[str] = ...) -> None: ...

class Device(_message.Message):
    __slots__ = ("name", "id")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    id: int
    def __init__(self, name: _Optional[str] = ..., id: _Optional[int] = ...) -> None: ...

class Execution(_message.Message):
    __slots__ = ("op", "graph_id", "input_ids", "output_ids", "mode", "tensors", "stack", "device_ids")
    OP_FIELD_NUMBER: _ClassVar[int]
    GRAPH_ID_FIELD_NUMBER: _ClassVar[int]
    INPUT_IDS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_IDS_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    STACK_FIELD_NUMBER: _ClassVar[int]
    DEVICE_IDS_FIELD_NUMBER: _ClassVar[int]
    op: str
    graph_id: str
    input_ids: _containers.RepeatedScalarFieldContainer[int]
    output_ids: _containers.RepeatedScalarFieldContainer[int]
    mode: int
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    stack: bytes
    device_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, op: _Optional[str] = ..., graph_id: _Optional[str] = ..., input_ids: _Optional[_Iterable[int]] = ..., output_ids: _Optional[_Iterable[int]] = ..., mode: _Optional[int] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., stack: _Optional[bytes] = ..., device_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Trace(_message.Message):
    __slots__ = ("graph_id", "node", "slot", "mode", "tensor", "device")
    GRAPH_ID_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    graph_id: str
    node: str
    slot: int
    mode: int
    tensor: Tensor
    device: str
    def __init__(self, graph_id: _Optional[str] = ..., node: _Optional[str] = ..., slot: _Optional[int] = ..., mode: _Optional[int] = ..., tensor: _Optional[_Union[Tensor, _Mapping]] = ..., device: _Optional[str] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "content", "floats", "doubles", "ints", "strings", "complex_floats", "longs", "bools", "complex_doubles", "half_bits", "unsigned_ints", "unsigned_longs", "float8_bits")
    class Shape(_message.Message):
        __slots__ = ("dim",)
        class Dim(_message.Message):
            __slots__ = ("size",)
            SIZE_FIELD_NUMBER: _ClassVar[int]
            size: int
            def __init__(self, size: _Optional[int] = ...) -> None: ...
        DIM_FIELD_NUMBER: _ClassVar[int]
        dim: _containers.RepeatedCompositeFieldContainer[Tensor.Shape.Dim]
        def __init__(self, dim: _Optional[_Iterable[_Union[Tensor.Shape.Dim, _Mapping]]] = ...) -> None: ...
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    DOUBLES_FIELD_NUMBER: _ClassVar[int]
    INTS_FIELD_NUMBER: _ClassVar[int]
    STRINGS_FIELD_NUMBER: _ClassVar[int]
    COMPLEX_FLOATS_FIELD_NUMBER: _ClassVar[int]
    LONGS_FIELD_NUMBER: _ClassVar[int]
    BOOLS_FIELD_NUMBER: _ClassVar[int]
    COMPLEX_DOUBLES_FIELD_NUMBER: _ClassVar[int]
    HALF_BITS_FIELD_NUMBER: _ClassVar[int]
    UNSIGNED_INTS_FIELD_NUMBER: _ClassVar[int]
    UNSIGNED_LONGS_FIELD_NUMBER: _ClassVar[int]
    FLOAT8_BITS_FIELD_NUMBER: _ClassVar[int]
    dtype: int
    shape: Tensor.Shape
    content: bytes
    floats: _containers.RepeatedScalarFieldContainer[float]
    doubles: _containers.RepeatedScalarFieldContainer[float]
    ints: _containers.RepeatedScalarFieldContainer[int]
    strings: _containers.RepeatedScalarFieldContainer[bytes]
    complex_floats: _containers.RepeatedScalarFieldContainer[float]
    longs: _containers.RepeatedScalarFieldContainer[int]
    bools: _containers.RepeatedScalarFieldContainer[bool]
    complex_doubles: _containers.RepeatedScalarFieldContainer[float]
    half_bits: _containers.RepeatedScalarFieldContainer[int]
    unsigned_ints: _containers.RepeatedScalarFieldContainer[int]
    unsigned_longs: _containers.RepeatedScalarFieldContainer[int]
    float8_bits: bytes
    def __init__(self, dtype: _Optional[int] = ..., shape: _Optional[_Union[Tensor.Shape, _Mapping]] = ..., content: _Optional[bytes] = ..., floats: _Optional[_Iterable[float]] = ..., doubles: _Optional[_Iterable[float]] = ..., ints: _Optional[_Iterable[int]] = ..., strings: _Optional[_Iterable[bytes]] = ..., complex_floats: _Optional[_Iterable[float]] = ..., longs: _Optional[_Iterable[int]] = ..., bools: _Optional[_Iterable[bool]] = ..., complex_doubles: _Optional[_Iterable[float]] = ..., half_bits: _Optional[_Iterable[int]] = ..., unsigned_ints: _Optional[_Iterable[int]] = ..., unsigned_longs: _Optional[_Iterable[int]] = ..., float8_bits: _Optional[bytes] = ...) -> None: ...
