from tests.system.probe.torch.conftest import broker, health_broker

__all__ = ["broker", "health_broker"]
