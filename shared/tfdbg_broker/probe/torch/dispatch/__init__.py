"""Intercepts the ops that PyTorch dispatches."""
