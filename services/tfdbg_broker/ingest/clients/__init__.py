"""The state and run control of connected clients, without I/O."""
