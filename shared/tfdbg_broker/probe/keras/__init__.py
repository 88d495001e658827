"""The Keras probe: `model.fit(x, y, callbacks=[DebugCallback()])`."""

from tfdbg_broker.probe.keras.callback import DebugCallback

__all__ = ["DebugCallback"]
