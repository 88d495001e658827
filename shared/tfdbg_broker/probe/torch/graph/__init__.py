"""Builds graph nodes from PyTorch's ops, modules and optimizers."""
