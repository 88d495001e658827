"""Parses the call stacks and source files that TensorBoard's session wrapper and hook send."""

from google.protobuf.message import DecodeError

from tfdbg_broker.errors import UserError
from tfdbg_broker.graph import is_user_file
from tfdbg_broker.proto.events import Frame, SourceFile, Stacks
from tfdbg_broker.proto.tfdbg_pb2 import CallTraceback, CodeDef, DebuggedSourceFiles, OpLog


def _decode_op_log(log: OpLog) -> Stacks:
    # Ops share most stacks and nearly all frames, so each is decoded once, keyed by its bytes.
    stack_indices: dict[bytes, int] = {}
    nodes = {
        entry.name: stack_indices.setdefault(code, len(stack_indices))
        for entry in log.log_entries
        if (code := entry.code_def)
    }
    frame_indices: dict[bytes, int] = {}
    stacks = [
        tuple([frame_indices.setdefault(trace, len(frame_indices)) for trace in code.traces])
        for code in map(CodeDef.FromString, stack_indices)
    ]
    frames = []
    for trace in map(CodeDef.Trace.FromString, frame_indices):
        file, function = log.id_to_string.get(trace.file_id, ""), log.id_to_string.get(trace.function_id, "")
        frames.append(Frame(file, trace.lineno, function, is_user_file(file)))
    return Stacks(frames, stacks, nodes)


def parse_stacks(message: bytes) -> Stacks:
    """Return the call stack of each op in the serialized CallTraceback `message`."""
    try:
        return _decode_op_log(CallTraceback.FromString(message).graph_traceback)
    except DecodeError as error:
        raise UserError("a traceback message could not be decoded") from error


def parse_sources(message: bytes) -> list[SourceFile]:
    """Return the non-empty files in the serialized DebuggedSourceFiles `message`."""
    try:
        files = DebuggedSourceFiles.FromString(message).source_files
    except DecodeError as error:
        raise UserError("a source file message could not be decoded") from error
    return [SourceFile(file.file_path, list(file.lines)) for file in files if file.lines]
