"""Traces a non-finite value forward when no harm was observed, to determine whether harm is possible."""

from collections import deque
from typing import Literal, NamedTuple

from tfdbg_broker.analysis.dataflow.run_dataflow import RunDataflow, TensorInstance, get_output_names
from tfdbg_broker.analysis.op_semantics import OpClass

# absorbed: an op computed finite values from it. unused: no op read it. tested: the program checked for it.
# mixed: it was combined with a harmful value. unwatched: it may have propagated to an unwatched sink.
PropagationEnd = Literal["absorbed", "unused", "tested", "mixed", "unwatched"]
_END_PRIORITY: tuple[PropagationEnd, ...] = ("mixed", "unwatched", "absorbed", "tested")


class ForwardTrace(NamedTuple):
    """Where a non-finite value stopped propagating."""

    end_reason: PropagationEnd
    path: list[TensorInstance]
    is_absorbed: bool  # on at least one path, regardless of `end_reason`


def trace_forward(
    dataflow: RunDataflow,
    start: TensorInstance,
    harmed_tensors: set[str],
    absorbing_class: OpClass | None = None,
) -> ForwardTrace:
    """Trace the value at `start` through `dataflow`.

    `harmed_tensors` are the non-finite sinks. If `absorbing_class` is given, only its ops count as absorbing.
    """
    predecessors: dict[str, TensorInstance | None] = {start.tensor: None}
    queue, fetches, has_class = deque([start]), dataflow.info.kind.fetches, dataflow.semantics.has_class
    ends: dict[PropagationEnd, TensorInstance] = {}
    while queue:
        instance = queue.popleft()
        consumers = dataflow.run_graph.consumers.get(instance.tensor, [])
        is_sink = instance.tensor in fetches or dataflow.get_node(instance.tensor).role in (
            "gradient",
            "update",
        )
        if instance.tensor in harmed_tensors:
            ends.setdefault("mixed", instance)
        elif instance.row is None and (is_sink or not (consumers or fetches)):
            ends.setdefault("unwatched", instance)
        for consumer in consumers:
            is_observed = dataflow.was_observed(consumer)
            for tensor in get_output_names(consumer):
                rows = dataflow.get_rows(tensor)
                if tensor in predecessors or (is_observed and not rows):
                    continue
                predecessors[tensor] = instance
                output = dataflow.find_first_nonfinite(tensor) or TensorInstance(
                    dataflow.run, tensor, rows[-1] if rows else None
                )
                if has_class(consumer.op, "finiteness_check"):
                    ends.setdefault("tested", output)
                elif dataflow.is_nonfinite(output) or (not rows and dataflow.may_be_nonfinite(tensor)):
                    queue.append(output)
                elif dataflow.may_be_nonfinite(tensor) and (
                    absorbing_class is None or has_class(consumer.op, absorbing_class)
                ):
                    ends.setdefault("absorbed", output)
    end_reason = next((reason for reason in _END_PRIORITY if reason in ends), None)
    path = [ends[end_reason] if end_reason else instance]
    while (predecessor := predecessors[path[-1].tensor]) is not None:
        path.append(predecessor)
    return ForwardTrace(end_reason or "unused", path[::-1], "absorbed" in ends)
