"""The lines that a probe prints to explain a wait."""

from tfdbg_broker.proto import probe as wire
from tfdbg_broker.proto.control import StopInfo


def describe_stop(stop: StopInfo, address: str) -> str:
    """Describe why the broker at `address` has paused the program at `stop`, and how to continue."""
    if stop.tensor is not None:
        location = f"at {stop.tensor} in run {stop.run}"
    elif stop.reason == "start":
        location = "before the first run"
    else:
        location = f"{'after' if stop.reason == 'condition' else 'before'} run {stop.run}"
    reason = {
        "start": "so that you can choose what to watch",
        "step": "after a step",
        "breakpoint": "on a breakpoint",
        "condition": f"on the condition '{stop.condition}'",
        "runs": "after the requested number of runs",
        "pause": "on request",
        "disk": "because its store cannot be written",
    }[stop.reason]
    if stop.reason == "disk":
        remedy = "free disk space or correct the error that the broker's terminal shows"
    else:
        remedy = "press Continue in the broker's page (its terminal shows the URL), or stop the broker"
    return f"paused {location} by the broker at {address}, {reason}. To continue, {remedy}"


def describe_pause_request(pause_request: wire.PauseRequest, address: str) -> str:
    """Describe the wait at `pause_request` until the broker at `address` decides whether it is a stop."""
    action = "check the last run for harm" if pause_request.at == "end" else "decide whether to pause here"
    return f"waiting for the broker at {address} to {action}. See its terminal, or stop it to continue"
