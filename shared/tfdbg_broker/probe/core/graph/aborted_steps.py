"""Infers from the ops of a run whether an error that the program caught aborted a step.

The probe does not see the `except` clause, so it cannot tell directly a library's fallback to another op
from a training loop that skips a batch or ends.
"""

from collections.abc import Sequence

from tfdbg_broker.probe.core.graph.builder import Subgraph
from tfdbg_broker.probe.core.graph.call_stacks import CallStack
from tfdbg_broker.proto.events import Node

type _OpKey = tuple[CallStack | None, str | None, str]


class AbortedStepDetector:
    """Classifies the failures of one run, whose ops and subgraphs are `path`."""

    def __init__(self, path: Sequence[Subgraph]) -> None:
        self._path = path
        self._first_indices: dict[_OpKey, int] = {}
        for index, subgraph in enumerate(path):
            for node in subgraph.nodes:
                self._first_indices.setdefault(_get_op_key(subgraph, node), index)

    def is_aborted(self, next_index: int, call_stack: CallStack | None) -> bool:
        """Return whether the op at `call_stack`, which raised just before `next_index`, aborted its step.

        The step continued if a new op follows within the same line of the user's code, or if the run
        reaches a backward op or an update before it repeats an op that preceded the failure.
        """
        user_frame = call_stack.user_frame if call_stack else None
        for index in range(next_index, len(self._path)):
            for node in self._path[index].nodes:
                key = _get_op_key(self._path[index], node)
                if node.role == "weight":  # a weight has a node only at its first use in a run
                    continue
                if self._first_indices.get(key, index) < next_index:
                    return True
                if node.forward or node.role in ("gradient", "update"):
                    return False
                if user_frame and key[0] and key[0].user_frame == user_frame:
                    return False
                user_frame = None
        return True


def _get_op_key(subgraph: Subgraph, node: Node) -> _OpKey:
    return subgraph.call_stacks.get(node.name), node.scope, node.op
