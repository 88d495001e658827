"""Tracks the identity, layout and storage of tensors."""
