"""One call of an impure op: its reads, its effects on storages, and its graph node."""

import torch
from msgspec import Struct

from tfdbg_broker.probe.core import mark_as_update, scopes
from tfdbg_broker.probe.torch.dispatch.op_schema import WRITING_USES, OpSchema, TensorArgument
from tfdbg_broker.probe.torch.graph.autograd_context import OpContext, intern_context
from tfdbg_broker.probe.torch.graph.builder import TorchGraphBuilder
from tfdbg_broker.probe.torch.tensors.storage_state import TensorVersion
from tfdbg_broker.probe.torch.tensors.weights import TrackedWeight


class OpCall(Struct, gc=False):
    """A call in progress. A listwise op has one for each list index."""

    builder: TorchGraphBuilder
    schema: OpSchema
    arguments: list[TensorArgument]
    argument_versions: list[TensorVersion]  # the version of each argument before the op
    context: OpContext | None  # None if the op is not observed; its writes are tracked anyway
    inputs: list[TensorVersion] = []
    control_inputs: list[TensorVersion] = []  # tensors that it overwrites, or uses only as metadata
    owner: TrackedWeight | None = None
    copies_uninitialized: bool = False

    def read_inputs(self, context: OpContext) -> None:
        """Resolve the versions that the op reads at `context`, before its kernel runs."""
        schema = self.schema
        for (tensor, use, label), version in zip(self.arguments, self.argument_versions, strict=True):
            storage = version.storage
            if use == "overwrites" or use == "metadata":
                if named := version.get_last_named():
                    self.control_inputs.append(named)
                continue
            if schema.selects and len(storage.writes) > 1:
                continue  # which writes are inputs depends on the selected region
            if (storage.uninitialized or storage.in_flight) and not schema.views:
                storage.in_flight = False
                self.copies_uninitialized = schema.copies and not storage.is_written(version.layout)
                # The program treats it as initialized, possibly by a kernel that is not dispatched.
                if use != "scatters" and not self.copies_uninitialized:
                    storage.mark_written(version.layout)
            source = self.builder.read_tensor(tensor, version, context, label)
            self.inputs.append(source)
            if schema.likely_origin and use == "modifies":
                self.builder.sampler.copy_before_overwrite(source)

    def find_owner(self, context: OpContext) -> None:
        """Set `owner`, and extend the scope of `context`, if the op belongs to one weight's optimizer step.

        The graph then shows the ops on a weight's gradient, state and update next to that weight.
        """
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor, _, _ in self.arguments):
            return
        in_optimizer_step = self.builder.optimizer_step is not None
        owners = {source.owner for source in (*self.inputs, *self.control_inputs)}
        for (_, use, _), version in zip(self.arguments, self.argument_versions, strict=True):
            if in_optimizer_step or use in WRITING_USES:
                owners.add(version.weight)
        owners.discard(None)
        self.owner = owners.pop() if len(owners) == 1 else None
        if self.owner or in_optimizer_step:
            scope = self.owner.optimizer_scope if self.owner else "optimizer"
            self.context = intern_context(context.call_stack, scopes.join(context.scope, scope))

    def apply_writes(self, results: list[torch.Tensor], in_flight: bool) -> list[TensorVersion]:
        """Record the op's writes, and return the versions of `results`, then of other written arguments.

        `in_flight` marks the writes as asynchronous.
        """
        schema, uses = self.schema, {}
        if schema.writes:
            uses = {id(tensor): use for tensor, use, _ in self.arguments if use in WRITING_USES}
            unreturned = uses.keys() - map(id, results)
            results = results + [tensor for tensor, _, _ in self.arguments if id(tensor) in unreturned]
        argument_storages = [version.storage for version in self.argument_versions]
        outputs = []
        for slot, tensor in enumerate(results):
            version, use = self.builder.versions.locate_tensor(tensor), uses.get(id(tensor))
            storage = version.storage
            version.written = use is not None or storage not in argument_storages
            outputs.append(version)
            if not version.written:
                continue
            if use:
                storage.begin_write(version.layout)
                version.version = storage.version
            storage.in_flight = in_flight
            if schema.allocates or self.copies_uninitialized or slot in schema.scratch_slots:
                storage.mark_allocated()
            elif storage.uninitialized and use != "scatters":
                storage.mark_written(version.layout)
            if self.context is None:
                self.builder.versions.register_alias(tensor, None)
                storage.clear()
                storage.last_writer = None
        return outputs

    def emit_node(self, name: str, context: OpContext, outputs: list[TensorVersion]) -> None:
        """Add the node `name` at `context`, and observe its `outputs`. The program may pause."""
        schema, inputs, first_output = self.schema, self.inputs, outputs[0]
        if schema.selects and not inputs:
            inputs = self.argument_versions[0].get_sources(first_output.layout if len(outputs) == 1 else None)
        node = self.builder.create_op_node(name, schema.name, context, inputs, outputs)
        if self.control_inputs:
            node.control_inputs = tuple([source.name.rpartition(":")[0] for source in self.control_inputs])
        if schema.opaque:
            node.opaque, node.note = True, node.note or "The ops inside it were not observed."
        if schema.writes:
            for version in outputs:
                weight = (
                    version.written
                    and version.storage.weights
                    and self.builder.register_write(version, context.call_stack)
                )
                if weight and version is first_output:
                    mark_as_update(node, weight.name, weight.variable_kind)
            if self.builder.optimizer_step and first_output.written and node.role == "op":
                self.builder.label_state_update(node, first_output)
        self.builder.add_node(node, context.call_stack, inputs, outputs, self.owner)
