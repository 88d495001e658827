"""Probes for TensorFlow: `attach` for eager code and `tf.function`, and `DebugSession` for sessions."""

from tfdbg_broker.probe.tensorflow.probe import TensorFlowProbe, attach
from tfdbg_broker.probe.tensorflow.session.debug_session import DebugSession

__all__ = ["DebugSession", "TensorFlowProbe", "attach"]
