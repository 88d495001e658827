"""Reads the dump directories of TensorFlow's Debugger V2."""
