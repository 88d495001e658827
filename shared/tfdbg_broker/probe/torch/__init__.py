"""The PyTorch probe: `with attach("localhost:6064", model=model) as probe: ...`"""

from tfdbg_broker.probe.torch.probe import TorchProbe, attach

__all__ = ["TorchProbe", "attach"]
