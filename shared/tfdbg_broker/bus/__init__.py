"""ZeroMQ between the services."""
