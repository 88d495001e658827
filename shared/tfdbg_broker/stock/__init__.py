"""Decodes the messages of TensorFlow's own (stock) debugger clients, without importing TensorFlow."""
