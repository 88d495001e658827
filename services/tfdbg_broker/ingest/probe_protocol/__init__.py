"""The server side of the probe protocol."""
