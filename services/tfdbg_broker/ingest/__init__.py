"""The gRPC service that clients connect to. It applies control's policy and sends events to history."""
