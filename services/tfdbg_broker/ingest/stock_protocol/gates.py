"""The gates of a stock client, and the replies that set them.

A client's op writes its tensor first and looks up its gate afterwards, so a change to an open gate leaves
it unknown whether the op waits for a reply. Therefore only closed gates are opened during a run, and all
are closed at its end. That also leaves no stale gate if the broker exits between runs.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tfdbg_broker.policy.plan import CapturePlan
from tfdbg_broker.proto.events import GraphPart
from tfdbg_broker.stock.gates import (
    DISABLED,
    READ_ONLY,
    READ_WRITE,
    GateState,
    encode_gate_changes,
    get_gate_key,
)


class DebugOp(NamedTuple):
    """One debug op, and the tensor and op type that it observes."""

    tensor: str | None  # None for an internal node that the runtime added
    op: str
    debug_op: str
    gated: bool
    controls_pause: bool  # of several debug ops on one tensor, only one pauses


class GateSettings(NamedTuple):
    """The gate states that a plan requires, with the replies that open and close those gates."""

    states: dict[str, GateState]
    lock_step: bool
    open_reply: bytes
    close_reply: bytes


class DebugOpTable:
    """All debug ops in a set of graphs, by the key that their tensors carry."""

    def __init__(self, parts: list[GraphPart]) -> None:
        self.graphs = tuple(part.graph for part in parts)
        self.devices = tuple(sorted({node.device for part in parts for node in part.nodes} - {""}))
        self.node_inputs = {node.name: node.inputs for part in parts for node in part.nodes}
        self.debug_ops: dict[str, DebugOp] = {}
        self._settings_cache: dict[tuple[bool, bool], GateSettings] = {}
        self._plan: CapturePlan | None = None
        op_types = {node.name: node.op for part in parts for node in part.nodes}
        gates = [gate for part in parts for gate in part.gates]
        pausing_debug_ops = {}
        for gate in sorted(gates, key=lambda gate: (gate.debug_op == "DebugIdentity", gate.debug_op)):
            pausing_debug_ops[gate.node, gate.slot] = gate.debug_op
        # Where graphs disagree, it is safe to treat the op as ungated, so ungated ones come last.
        for gate in sorted(gates, key=lambda gate: not gate.gated):
            op = op_types.get((gate.tensor or "").rpartition(":")[0], "")
            controls_pause = pausing_debug_ops[gate.node, gate.slot] == gate.debug_op
            self.debug_ops[get_gate_key(gate)] = DebugOp(
                gate.tensor, op, gate.debug_op, gate.gated, controls_pause
            )

    def get_gate_settings(
        self, plan: CapturePlan, *, lock_step: bool = False, is_task: bool = False
    ) -> GateSettings:
        """Return the gate settings for `plan`.

        With `lock_step`, every open gate is READ_WRITE even if nothing may stop. `is_task` is for a cluster's
        task, whose stream has no end at which gates could change.
        """
        if plan is not self._plan:
            self._plan, self._settings_cache = plan, {}
        if (lock_step, is_task) not in self._settings_cache:
            self._settings_cache[lock_step, is_task] = self._compute_gate_settings(
                plan, lock_step or is_task, is_task
            )
        return self._settings_cache[lock_step, is_task]

    def _compute_gate_settings(self, plan: CapturePlan, lock_step: bool, is_task: bool) -> GateSettings:
        required_keys = []
        for key, debug_op in self.debug_ops.items():
            if debug_op.tensor is not None:
                action = plan.get_action(debug_op.tensor, debug_op.op, not debug_op.gated)
                lock_step |= action.may_stop
                # An ungated tensor cannot be made to wait later, so it waits from the start.
                if action.keep != "nothing" or not debug_op.gated:
                    required_keys.append(key)
        if is_task and self.debug_ops and not plan.config.detached:
            # The task reads replies only after a tensor that waits, so one small one always does.
            required_keys.append(
                min(self.debug_ops, key=lambda key: self.debug_ops[key].op not in ("Const", "VarHandleOp"))
            )
        if lock_step:
            states = dict.fromkeys(required_keys, READ_WRITE)
        else:
            states = dict.fromkeys((key for key in required_keys if self.debug_ops[key].gated), READ_ONLY)
        close_reply = encode_gate_changes((key, DISABLED) for key in states)
        return GateSettings(states, lock_step, encode_gate_changes(states.items()), close_reply)


@dataclass
class GateTable:
    """The open gates of one client process, as far as the broker knows them."""

    states: dict[str, GateState]
    close_reply: bytes = b""
    awaits_replies: bool = False  # some gate is READ_WRITE, so the client still reads replies

    def open(self, settings: GateSettings, table: DebugOpTable, *, running: bool) -> bytes:
        """Open the gates of `settings` that can be opened safely, and return the reply that does so.

        `table` describes the gates. While ops are `running`, the state of an ungated op must not change.
        """
        if not self.states and not running:
            self.states, self.close_reply = dict(settings.states), settings.close_reply
            self.awaits_replies = settings.lock_step and bool(settings.states)
            return settings.open_reply
        new_states = {
            key: state
            for key, state in settings.states.items()
            if key not in self.states and (table.debug_ops[key].gated or not running)
        }
        self.states.update(new_states)
        self.close_reply += encode_gate_changes((key, DISABLED) for key in new_states)
        self.awaits_replies |= settings.lock_step and bool(new_states)
        return encode_gate_changes(new_states.items())

    def is_missing_gates(self, settings: GateSettings) -> bool:
        """Return whether `settings` requires a gate state that is not in effect."""
        return any(self.states.get(key) not in (state, READ_WRITE) for key, state in settings.states.items())

    def close(self) -> bytes:
        """Close all gates, and return the reply that does so."""
        reply, self.close_reply, self.states, self.awaits_replies = self.close_reply, b"", {}, False
        return reply
