"""The adapter API: the framework-independent part of a probe.

An adapter imports only from this package, never from its modules. It subclasses `Probe`, and reports ops
and their outputs to a `Recorder`. docs/architecture.md describes the contract.
"""

from tfdbg_broker.probe.core.entry_buffer import MAX_BUFFERED_BYTES, NumpyBackend, Sample, SampleBackend
from tfdbg_broker.probe.core.graph import scopes
from tfdbg_broker.probe.core.graph.builder import GraphOp, OutputSlot, Subgraph, build_output_slots
from tfdbg_broker.probe.core.graph.call_stacks import CallStack, capture_stack, intern_frame, intern_stack
from tfdbg_broker.probe.core.graph.weights import (
    build_gradient_node,
    build_update_node,
    build_weight_node,
    mark_as_update,
)
from tfdbg_broker.probe.core.origins import is_non_finite_origin
from tfdbg_broker.probe.core.patching import PatchSet, replace_attribute, wrap_function
from tfdbg_broker.probe.core.probe import MAX_UNMARKED_RUN_OPS, Probe, ScopeContext
from tfdbg_broker.probe.core.recorder import Recorder, get_program_name
from tfdbg_broker.probe.core.scalars import format_scalar_error, require_scalar, to_scalar
from tfdbg_broker.probe.core.taps import get_keep_levels, is_tapped, may_pause, select_taps
from tfdbg_broker.probe.core.transport.endpoint import DEFAULT_ADDRESS, Endpoint, Tls

__all__ = [
    "DEFAULT_ADDRESS",
    "MAX_BUFFERED_BYTES",
    "MAX_UNMARKED_RUN_OPS",
    "CallStack",
    "Endpoint",
    "GraphOp",
    "NumpyBackend",
    "OutputSlot",
    "PatchSet",
    "Probe",
    "Recorder",
    "Sample",
    "SampleBackend",
    "ScopeContext",
    "Subgraph",
    "Tls",
    "build_gradient_node",
    "build_output_slots",
    "build_update_node",
    "build_weight_node",
    "capture_stack",
    "format_scalar_error",
    "get_keep_levels",
    "get_program_name",
    "intern_frame",
    "intern_stack",
    "is_non_finite_origin",
    "is_tapped",
    "mark_as_update",
    "may_pause",
    "replace_attribute",
    "require_scalar",
    "scopes",
    "select_taps",
    "to_scalar",
    "wrap_function",
]
