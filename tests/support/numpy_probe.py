"""A minimal adapter for NumPy, for tests of the probe core that need no framework."""

from contextlib import nullcontext

import numpy as np

from tfdbg_broker.probe.core import Endpoint, Probe, Recorder, capture_stack
from tfdbg_broker.proto.events import Node


class NumpyProbe(Probe):
    """A probe without hooks, to which a test reports each op itself."""

    def __init__(self, address):
        # The client name selects the table of op semantics, and the tests use PyTorch's op names.
        super().__init__(lambda: Recorder(Endpoint.parse(address), "torch"))

    def install_hooks(self):
        """Return a context without any effect."""
        return nullcontext()

    def reset_run_state(self):
        """Do nothing, since this adapter buffers no samples."""

    def observe_array(self, name, value, inputs=(), op=None, **node_fields):
        """Record `value` as the output of a node `name` that the caller's line created."""
        value = np.array(value)  # a copy, since health is computed later
        self.recorder.begin_run()
        node = Node(name, op or name, inputs=inputs, outputs=(value.dtype.name,), **node_fields)
        self.recorder.observe(self.recorder.add_op(node, capture_stack(2)).slots[0], value)
