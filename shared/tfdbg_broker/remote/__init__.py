"""Controls a live broker from Python: `with connect("tfdbg-store") as debugger: ...`."""

from tfdbg_broker.remote.connection import BrokerGone
from tfdbg_broker.remote.debugger import Debugger, connect
from tfdbg_broker.remote.events import GraphEvent, RunEvent, ValueEvent
from tfdbg_broker.remote.stop import Stop, StopIsOver

__all__ = ["BrokerGone", "Debugger", "GraphEvent", "RunEvent", "Stop", "StopIsOver", "ValueEvent", "connect"]
