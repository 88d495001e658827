"""Decides which tensors one client sends and where it pauses, for both ingest and the probes."""

from typing import NamedTuple

from tfdbg_broker.health.conditions import Condition, parse_condition
from tfdbg_broker.policy.resolver import RuleResolver, compile_selector
from tfdbg_broker.proto.control import ClientConfig, Keep, Policy, Reason, ResumeTarget
from tfdbg_broker.proto.events import Health


class TensorAction(NamedTuple):
    """What a plan requires for one tensor."""

    keep: Keep  # at a stop, the value is stored regardless
    may_stop: bool  # `CapturePlan.get_stop_cause` must be called before any op consumes the tensor
    stop: Reason | None = None  # the reason for an unconditional stop
    conditions: tuple[Condition, ...] = ()  # to evaluate on the tensor's health


class StopCause(NamedTuple):
    """The reason for a stop, and the canonical text of the condition that was met, if any."""

    reason: Reason
    condition: str | None = None


class CapturePlan:
    """The decisions that follow from one `ClientConfig`, cached by tensor.

    In its methods, `tensor` is a tensor name, `op` is its op type, and `ungated` means that the client
    sends the tensor whether or not it is watched.
    """

    def __init__(self, config: ClientConfig, previous: "CapturePlan | None" = None) -> None:
        """Build the plan for `config`, reusing the rule cache of `previous` if the policy is unchanged."""
        self.config = config
        policy = Policy(keep_unasked=False) if config.detached else config.policy
        self._target = target = ResumeTarget() if config.detached else config.goal
        self._interrupt = None if config.detached else config.interrupt
        self._policy: Policy = policy
        self.resolver: RuleResolver
        if previous and previous._policy == policy and previous.config.recording == config.recording:
            self.resolver = previous.resolver
        else:
            self.resolver = RuleResolver(policy, config.recording)

        self._policy_conditions = [parse_condition(text) for text in policy.conditions]
        target_conditions = [parse_condition(text) for text in target.until]
        self._all_conditions = target_conditions + self._policy_conditions
        enabled_conditions = self._all_conditions if target.breakpoints else target_conditions
        self._tensor_conditions = [
            condition for condition in enabled_conditions if not condition.is_run_check
        ]
        self._is_target_tensor = compile_selector(target.to) if target.to else None
        self._actions: dict[tuple[str, str, bool], TensorAction] = {}

        # The names of the checks that the client waits for after each run, and of those in the resume target.
        self.run_checks = _get_run_check_names(enabled_conditions)
        self.target_run_checks = _get_run_check_names(target_conditions)

        rules = self.resolver.rules
        has_breakpoints = any(rule.pause for rule in rules)
        self.has_watches = has_breakpoints or bool(self._all_conditions)
        self.has_watches |= any(rule.keep in ("health", "values") for rule in rules)
        self.may_stop = bool(target.step or target.to or self._tensor_conditions)
        self.may_stop |= has_breakpoints and target.breakpoints
        self.is_idle = not (self.has_watches or self.may_stop)
        # Whether the user requested a stop or values. Only then may a stalled store block the client.
        self.is_lossless = self.may_stop or bool(self.run_checks) or target.run is not None
        self.is_lossless |= self._interrupt in ("start", "pause")
        self.is_lossless |= not policy.health_only and any(rule.keep == "values" for rule in rules)

    def get_action(self, tensor: str, op: str, ungated: bool = False) -> TensorAction:
        """Return what to store of `tensor`, and whether the client may stop at it.

        `op` is its op type, and `ungated` means that the client sends it even if it is not watched.
        """
        action = self._actions.get((tensor, op, ungated))
        if action is None:
            action = self._actions[tensor, op, ungated] = self._compute_action(tensor, op, ungated)
        return action

    def is_watched(self, tensor: str, op: str, ungated: bool = False) -> bool:
        """Return whether the policy observes `tensor`, regardless of the resume target.

        `op` and `ungated` are as for `get_action`.
        """
        keep, has_breakpoint = self._resolve_rules(tensor, op, ungated)
        return (
            keep != "nothing"
            or has_breakpoint
            or any(condition.covers_tensor(tensor) for condition in self._policy_conditions)
        )

    def get_stop_cause(
        self, tensor: str, op: str, health: Health | None, ungated: bool = False
    ) -> StopCause | None:
        """Return why the client stops at `tensor` with the given `health`, or None if it continues.

        `op` and `ungated` are as for `get_action`.
        """
        action = self.get_action(tensor, op, ungated)
        if health is not None:
            for condition in action.conditions:
                if condition.is_met(health):
                    return StopCause("condition", condition.text)
        if action.stop:
            return StopCause(action.stop)
        if self._interrupt in ("pause", "disk") and action.keep != "nothing":
            return StopCause(self._interrupt)
        return None

    def get_stop_reason_before_run(self, run: int) -> Reason | None:
        """Return why the client stops before `run` starts, or None if it continues."""
        if self._interrupt != "start" and self._target.run is not None and run >= self._target.run:
            return "runs"
        return self._interrupt

    def _resolve_rules(self, tensor: str, op: str, ungated: bool) -> tuple[Keep, bool]:
        return self.resolver.resolve(
            tensor, op, "values" if ungated and self._policy.keep_unasked else "nothing"
        )

    def _compute_action(self, tensor: str, op: str, ungated: bool) -> TensorAction:
        keep, has_breakpoint = self._resolve_rules(tensor, op, ungated)
        if has_breakpoint:
            keep = "values"
        elif keep == "nothing" and (
            covering := [condition for condition in self._all_conditions if condition.covers_tensor(tensor)]
        ):
            # Run-level checks read health. The values at a non-finite value's origin are selected separately.
            keep = "health" if all(condition.is_run_check for condition in covering) else "values"
        stop: Reason | None = None
        if self._target.step == "any" or (self._target.step and keep != "nothing"):
            stop = "step"
        elif (has_breakpoint and self._target.breakpoints) or (
            self._is_target_tensor and self._is_target_tensor(tensor, op)
        ):
            stop = "breakpoint"
        if stop:
            keep = "values"
        elif keep == "values" and self._policy.health_only:
            keep = "health"
        conditions = tuple(
            condition for condition in self._tensor_conditions if condition.covers_tensor(tensor)
        )
        return TensorAction(keep, bool(stop or conditions), stop, conditions)


def _get_run_check_names(conditions: list[Condition]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(condition.text for condition in conditions if condition.is_run_check))
