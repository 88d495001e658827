"""Adds a node and an observation for each tensor of the current run, including weights and feeds."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from msgspec.structs import replace
from torch.nn import Parameter

from tfdbg_broker.probe.core import (
    CallStack,
    GraphOp,
    Recorder,
    build_gradient_node,
    build_update_node,
    build_weight_node,
    mark_as_update,
    scopes,
)
from tfdbg_broker.probe.torch.capture.sampler import TensorSampler
from tfdbg_broker.probe.torch.graph.autograd_context import OpContext, get_backward_context
from tfdbg_broker.probe.torch.graph.module_registry import ModuleRegistry
from tfdbg_broker.probe.torch.graph.optimizer_state import OptimizerStateKey, OptimizerStep
from tfdbg_broker.probe.torch.tensors.layout import NESTED, VALUELESS
from tfdbg_broker.probe.torch.tensors.storage_state import StorageState, TensorVersion
from tfdbg_broker.probe.torch.tensors.versions import VersionRegistry
from tfdbg_broker.probe.torch.tensors.weights import TrackedWeight
from tfdbg_broker.proto.events import Node

# Schema argument names that would be uninformative or misleading as the name of a feed.
_GENERIC_LABELS = frozenset({"", "self", "other", "tensors", "src", "mat1", "mat2", "weight", "bias"})
_MAX_CACHED_OPS = 200_000
_get_name = attrgetter("name")
_MODIFIED_NOTE = "The tensor after writes through its views, or after a transfer."


class TorchGraphBuilder:
    """Creates the nodes of the current run, and passes their outputs to the sampler."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.versions = VersionRegistry()
        self.modules = ModuleRegistry(recorder.reserve_name, self.versions)
        self.sampler = TensorSampler(recorder)
        self.optimizer_step: OptimizerStep | None = None
        self._read_weights: dict[TrackedWeight, CallStack] = {}
        self._updated_weights: dict[TrackedWeight, tuple[TensorVersion, CallStack]] = {}
        self._argument_storages: set[StorageState] = set()
        self._name_counts: dict[str, int] = {}
        self._stable_names: dict[tuple[str, int], str] = {}
        self._pure_ops: dict[tuple[object, ...], GraphOp] = {}

    def create_op_node(
        self,
        name: str,
        op: str,
        context: OpContext,
        inputs: Sequence[TensorVersion],
        outputs: Sequence[TensorVersion],
    ) -> Node:
        """Return the node `name` of type `op` in `context`, which computes `outputs` from `inputs`.

        Report a gap if any of `outputs` cannot be read.
        """
        node = _build_op_node(name, op, context, inputs, outputs)
        if node.note and any(_is_coverage_gap(output, context) for output in outputs):
            self.sampler.report_unreadable(name)
        return node

    def add_node(
        self,
        node: Node,
        call_stack: CallStack,
        inputs: Sequence[TensorVersion],
        outputs: Sequence[TensorVersion],
        owner: TrackedWeight | None = None,
    ) -> None:
        """Add `node` at `call_stack`, and observe the `outputs` computed from `inputs`. The program may
        pause.

        `owner` is the weight from whose gradient the outputs derive.
        """
        op = self._recorder.add_op(node, call_stack)
        for slot, version in enumerate(outputs):
            version.owner = owner
            self._name_version(version, op.tensors[slot], call_stack)
        self.sampler.observe_op(op, inputs, outputs)

    def add_pure_op(
        self, op_type: str, context: OpContext, inputs: list[TensorVersion], output: TensorVersion
    ) -> str:
        """Add a pure op of `op_type` as `add_node` does, and return its name.

        Its node is built once, and then looked up by `context`, `inputs` and the dtype and device of
        `output`.
        """
        key = (
            context,
            op_type,
            output.layout.name or output.layout,
            output.storage.device,
            *map(_get_name, inputs),
        )
        op = self._pure_ops.get(key)
        if op is None or not self._recorder.reuse_op(op, context.call_stack):
            name = self._recorder.assign_name(context.call_stack, context.scope, op_type)
            op = self._recorder.add_op(
                self.create_op_node(name, op_type, context, inputs, (output,)), context.call_stack
            )
            if len(self._pure_ops) > _MAX_CACHED_OPS:
                self._pure_ops.clear()
            self._pure_ops.setdefault(key, op)
        self._name_version(output, op.tensors[0], context.call_stack)
        self.sampler.observe_op(op, inputs, (output,))
        return op.node.name

    def read_tensor(
        self, tensor: torch.Tensor, version: TensorVersion, context: OpContext, label: str = ""
    ) -> TensorVersion:
        """Return the named version that an op at `context` reads from `tensor`, given its cached `version`.

        A node is added first for a weight, for a feed, which is named `label`, and for a tensor that was
        modified through a view.
        """
        storage = version.storage
        weight = storage.weights.get(version.layout) if storage.weights else None
        if weight is None and (tensor.is_leaf if tensor.requires_grad else type(tensor) is Parameter):
            weight = self._discover_weight(tensor, version)
        if weight and weight not in self._read_weights:
            return self._add_weight_read(weight, version, context)
        if version.name and version.version == storage.version:
            return version
        sources = version.get_sources()
        if not sources:
            return self._add_feed(tensor, version, context, label)
        if len(sources) == 1 and (source := version.get_last_named()):
            if source.version != storage.version:  # the later writes do not overlap it
                source = replace(source, version=storage.version, tensor_id=id(tensor))
                self.versions.register_version(source, renames=False)
            return source
        name = self._recorder.assign_name(context.call_stack, context.scope, "modified")
        node = Node(name, "modified", scope=context.scope, forward=context.forward, note=_MODIFIED_NOTE)
        return self._add_alias_node(node, context.call_stack, version, sources, sources[-1].owner)

    def add_arguments(self, arguments: Sequence[tuple[str, torch.Tensor]], context: OpContext) -> None:
        """Add an input node at `context` for each name and tensor in `arguments`."""
        versions_by_id: dict[int, TensorVersion] = {}
        for label, tensor in arguments:
            version = self.versions.find_version(tensor)
            if version.weight or version.dtype is None:
                continue
            self._argument_storages.add(version.storage)
            node = Node(
                self._assign_stable_name(scopes.join(context.scope, label)), "input", scope=context.scope
            )
            if not (sources := version.get_sources()):
                node.role, node.inputs = "feed", _list_earlier_writers(version)
            argument = self._add_alias_node(node, context.call_stack, version, sources)
            # A tensor that is passed twice, as inputs and as labels, keeps its first name.
            if (first_argument := versions_by_id.setdefault(id(tensor), argument)) is not argument:
                self.versions.register_version(first_argument, renames=True)

    def get_gradient_context(self, leaf: torch.Tensor, fallback: OpContext) -> OpContext:
        """Return the context of the gradient of `leaf`, or `fallback` if `leaf` is not a weight."""
        if weight := self.versions.find_version(leaf).weight:
            return get_backward_context(
                weight.name, self._read_weights.get(weight, fallback.call_stack), weight.scope
            )
        return fallback

    def add_gradient(self, leaf: torch.Tensor, gradient: torch.Tensor, fallback: OpContext) -> None:
        """Add the node for `gradient` if `leaf` is a weight. `fallback` is as in `get_gradient_context`."""
        weight_version, gradient_version = (
            self.versions.find_version(leaf),
            self.versions.find_version(gradient),
        )
        if (weight := weight_version.weight) is None:
            return
        context = self.get_gradient_context(leaf, fallback)
        if weight not in self._read_weights:
            self._add_weight_read(weight, weight_version, context)
        sources = gradient_version.get_sources() or [
            self._add_feed(gradient, gradient_version, context, "gradient")
        ]
        name = self._assign_stable_name(f"{weight.name}.grad")
        node = build_gradient_node(
            name, "gradient", weight=weight.name, scope=weight.scope, forward=weight.name
        )
        self._add_alias_node(node, context.call_stack, gradient_version, sources, weight)

    def register_write(self, version: TensorVersion, call_stack: CallStack) -> TrackedWeight | None:
        """Mark the weights that overlap `version` as updated at `call_stack`.

        Return the written weight if there is exactly one, and it is learned.
        """
        if weight := version.weight:
            written = {version.layout: weight}
        else:
            weights = version.storage.weights or {}
            written = {
                layout: weight for layout, weight in weights.items() if layout.overlaps(version.layout)
            }
        for layout, weight in written.items():
            weight.learned |= layout.dtype.is_floating_point
            if weight.learned:
                weight_version = (
                    version if layout is version.layout else TensorVersion(version.storage, layout, 0)
                )
                self._updated_weights[weight] = (weight_version, call_stack)
        return weight if weight and len(written) == 1 and weight.learned else None

    def add_updates(self) -> None:
        """Add an update node with the final value of each weight that was written since the last call."""
        updated, self._updated_weights = self._updated_weights, {}
        for weight, (version, call_stack) in updated.items():
            if version.is_alive() and (sources := version.get_sources()):
                name = self._assign_stable_name(f"{weight.name}.update")
                node = build_update_node(
                    name, "update", weight=weight.name, scope=weight.scope, variable_kind=weight.variable_kind
                )
                self._add_alias_node(node, call_stack, version, sources)

    def label_state_update(self, node: Node, written: TensorVersion) -> None:
        """Make `node` an update if `written`, its first output, is state of the running optimizer."""
        state = self.optimizer_step.find_state(written.tensor_id) if self.optimizer_step else None
        if self.optimizer_step and state and (owner := self.versions.find_version(state.parameter).weight):
            mark_as_update(node, _get_state_name(owner, state), "optimizer_state")
            self.optimizer_step.update_outputs.add(f"{node.name}:0")

    def add_state_updates(self, step: OptimizerStep) -> None:
        """Add an update for each state tensor that `step` wrote with a fused op, or replaced."""
        for state, tensor in step.iterate_states():
            version = self.versions.find_version(tensor)
            writes = version.storage.writes
            if not writes or writes[-1].name in step.update_outputs or not tensor.is_floating_point():
                continue
            owner, sources, call_stack = (
                self.versions.find_version(state.parameter).weight,
                version.get_sources(),
                writes[-1].call_stack,
            )
            if owner and sources and call_stack and sources[-1].name != _get_state_name(owner, state) + ":0":
                variable = _get_state_name(owner, state)
                name = self._assign_stable_name(f"{variable}.update")
                node = build_update_node(
                    name,
                    "update",
                    weight=variable,
                    scope=owner.optimizer_scope,
                    variable_kind="optimizer_state",
                )
                self._add_alias_node(node, call_stack, version, sources, owner)

    def add_overflow_flag(self, flag: torch.Tensor, context: OpContext) -> None:
        """Add a node for a loss scaler's `flag`, which is positive if it skips the optimizer's step.

        The node gets the call stack of `context`.
        """
        version = self.versions.find_version(flag)
        node = Node(self._assign_stable_name("loss_scaler/found_inf"), "found_inf", scope="loss_scaler")
        node.note = "If it is positive, the loss scaler skips this optimizer step."
        self._add_alias_node(node, context.call_stack, version, version.get_sources())

    def preview_parameters(self) -> None:
        """Add the parameters to the graph before any op runs, so that a user can select them at the first
        stop.
        """
        for weight in self.modules.get_parameters():
            node = _build_read_node(weight)
            node.device, node.outputs = weight.device, (weight.dtype,)
            self._recorder.add_op(node, None)

    def end_run(self) -> None:
        """Reset the per-run state, and flush the sampler."""
        self.versions.end_run()
        self.optimizer_step = None
        for run_state in (
            self._read_weights,
            self._updated_weights,
            self._argument_storages,
            self._name_counts,
        ):
            run_state.clear()
        self.sampler.end_run()

    def _name_version(
        self, version: TensorVersion, name: str, call_stack: CallStack, renames: bool = False
    ) -> None:
        version.name, version.call_stack, storage = name, call_stack, version.storage
        if version.written:
            storage.writes.append(version)
            storage.last_writer = name
        if not storage.in_flight:
            self.versions.register_version(version, renames)

    def _add_alias_node(
        self,
        node: Node,
        call_stack: CallStack,
        version: TensorVersion,
        sources: Sequence[TensorVersion],
        owner: TrackedWeight | None = None,
    ) -> TensorVersion:
        """Add `node`, which computes nothing, and return the current state of `version` under its name.

        The node has the inputs `sources` and the stack `call_stack`. `owner` is the weight that the returned
        version belongs to, if any.
        """
        alias = version.get_current_version()
        node.device, node.outputs = alias.storage.device, (alias.dtype,)
        if sources:
            node.inputs = tuple(map(_get_name, sources))
        op, alias.owner = self._recorder.add_op(node, call_stack), owner
        self._name_version(alias, op.tensors[0], call_stack, True)
        self.sampler.observe_op(op, sources, (alias,))
        return alias

    def _discover_weight(self, tensor: torch.Tensor, version: TensorVersion) -> TrackedWeight | None:
        """Return the weight for the untracked leaf `tensor`, or None if it is an input or a temporary.

        `version` is the tensor's current version, whose storage keeps the weight.
        """
        storage = version.storage
        if isinstance(tensor, Parameter):
            self.modules.scan_weights()
        elif (
            storage.weights
            or storage in self._argument_storages
            or torch._C._current_autograd_node() is not None
        ):
            return None
        storage.weights = storage.weights or {}
        return storage.weights.setdefault(
            version.layout, TrackedWeight("weight", "tensor", None, learned=True)
        )

    def _add_weight_read(
        self, weight: TrackedWeight, version: TensorVersion, context: OpContext
    ) -> TensorVersion:
        self._read_weights[weight] = context.call_stack
        weight.scope = weight.module_info.scope if weight.module_info else context.scope
        if weight.module_info is None:
            weight.name = self._recorder.assign_name(context.call_stack, context.scope, "weight")
            weight.label = weight.name.rpartition("/")[2]
        return self._add_alias_node(
            _build_read_node(weight), context.call_stack, version, version.get_sources()
        )

    def _add_feed(
        self, tensor: torch.Tensor, version: TensorVersion, context: OpContext, label: str
    ) -> TensorVersion:
        state = self.optimizer_step.find_state(id(tensor)) if self.optimizer_step else None
        owner = self.versions.find_version(state.parameter).weight if state else None
        if state and owner:
            variable = _get_state_name(owner, state)
            name = self._assign_stable_name(variable)
            node = build_weight_node(
                name, "state", weight=variable, scope=owner.optimizer_scope, variable_kind="optimizer_state"
            )
            return self._add_alias_node(node, context.call_stack, version, (), owner)
        if version.storage.is_literal and not version.storage.last_writer:
            name = self._recorder.assign_name(context.call_stack, context.scope, "constant")
            node = Node(name, "constant", scope=context.scope)
        else:
            base_name = "input" if label in _GENERIC_LABELS else label
            name = self._recorder.assign_name(context.call_stack, context.scope, base_name)
            node = Node(name, "input", scope=context.scope, role="feed")
        node.inputs = _list_earlier_writers(version)
        return self._add_alias_node(node, context.call_stack, version, ())

    def _assign_stable_name(self, base_name: str) -> str:
        """Return a name that is the same in every run for the n-th use of `base_name`, at any source line."""
        key = (base_name, self._name_counts.get(base_name, 0))
        self._name_counts[base_name] = key[1] + 1
        return self._stable_names.get(key) or self._stable_names.setdefault(
            key, self._recorder.reserve_name(base_name)
        )


def _get_state_name(owner: TrackedWeight, state: OptimizerStateKey) -> str:
    return f"{owner.name}.{state.key}"


def _list_earlier_writers(version: TensorVersion) -> tuple[str, ...]:
    """Return the tensor of an earlier run that produced the feed `version`, if there is one."""
    return (version.storage.last_writer,) if version.storage.last_writer else ()


def _build_read_node(weight: TrackedWeight) -> Node:
    if weight.learned:
        return build_weight_node(
            weight.name, weight.op, scope=weight.scope, variable_kind=weight.variable_kind
        )
    return Node(weight.name, weight.op, scope=weight.scope)


def _build_op_node(
    name: str, op: str, context: OpContext, inputs: Sequence[TensorVersion], outputs: Sequence[TensorVersion]
) -> Node:
    dtypes = tuple([version.dtype for version in outputs])
    node = Node(name, op, outputs[0].storage.device, tuple(map(_get_name, inputs)), (), dtypes)
    node.scope, node.forward = context.scope, context.forward
    if None in dtypes:
        node.note = _describe_unobserved(outputs[dtypes.index(None)])
    return node


def _is_coverage_gap(output: TensorVersion, context: OpContext) -> bool:
    """Return whether `output`, of an op at `context`, is unreadable in a way that could hide harm."""
    # The inference fast path of `nn.TransformerEncoder` nests a padded batch, and pads its output again.
    # If it is given a nested tensor, that tensor's producer or consumer is a gap, or it is a result.
    if output.layout is NESTED and context.caller_flags.in_transformer:
        return False
    return output.layout.name is None and output.layout is not VALUELESS


def _describe_unobserved(version: TensorVersion) -> str:
    if version.layout is VALUELESS:
        return "This tensor stores no values, so it was not observed."
    if version.layout.name is None:
        return "The probe cannot read this kind of tensor, so it was not observed."
    if version.storage.in_flight:
        return "Its result is asynchronous, and is observed where it is first used."
    return "Memory that has not been written yet is not observed."
