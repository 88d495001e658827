"""The views that draw a tensor's values."""
