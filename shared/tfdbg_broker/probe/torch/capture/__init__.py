"""Captures the values and health of tensors."""
