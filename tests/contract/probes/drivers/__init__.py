"""A `ProbeDriver` for each probe. To put another probe under the contract, add its driver to DRIVERS."""

from tests.contract.probes.drivers.tensorflow_drivers import (
    EagerDriver,
    FunctionDriver,
    KerasDriver,
    SessionDriver,
)
from tests.contract.probes.drivers.torch_driver import TorchDriver

DRIVERS = {
    "torch": TorchDriver(),
    "eager": EagerDriver(),
    "function": FunctionDriver(),
    "keras": KerasDriver(),
    "session": SessionDriver(),
}
