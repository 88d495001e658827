"""The server side of TensorFlow's debugger protocol."""
