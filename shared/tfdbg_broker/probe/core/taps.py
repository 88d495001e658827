"""Selects the tensors that an adapter must deliver to the recorder under a capture plan."""

from collections.abc import Iterable

from tfdbg_broker.policy.plan import CapturePlan
from tfdbg_broker.probe.core.graph.builder import OutputSlot
from tfdbg_broker.proto.control import Keep


def select_taps(plan: CapturePlan, slots: Iterable[OutputSlot]) -> dict[str, Keep]:
    """Return the tensors among `slots` that `plan` needs, by name, with what is kept of each.

    A plan that may stop needs every tensor, since a step can end at any of them. The inputs of a
    selected op are included with "nothing": they are stored only if the op creates a non-finite value.
    """
    taps: dict[str, Keep] = {}
    for slot in () if plan.is_idle else slots:
        keep = plan.get_action(slot.tensor, slot.node.op).keep
        if plan.may_stop or keep != "nothing":
            taps[slot.tensor] = keep
            for tensor in slot.node.inputs:
                taps.setdefault(tensor, "nothing")
    return taps


def is_tapped(plan: CapturePlan, tensor: str, op: str) -> bool:
    """Return whether `plan` needs `tensor`, an output of an op of type `op`, regardless of its consumers."""
    return plan.may_stop or plan.get_action(tensor, op).keep != "nothing"


def get_keep_levels(plan: CapturePlan, slots: Iterable[OutputSlot]) -> list[Keep]:
    """Return what `plan` keeps of each of `slots`, in the form that `Recorder.observe_many` takes."""
    return [plan.get_action(slot.tensor, slot.node.op).keep for slot in slots]


def may_pause(plan: CapturePlan) -> bool:
    """Return whether `Recorder.observe` may block under `plan`, at a stop or for an interrupt."""
    return plan.may_stop or plan.config.interrupt is not None
