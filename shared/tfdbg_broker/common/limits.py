"""Limits on input, each set above real use. docs/limits.md lists them for users."""

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

MESSAGE_BYTES = 512 * MIB  # one gRPC message
TENSOR_BYTES = 4 * GIB
UNFINISHED_BYTES = 8 * GIB  # chunks held for tensors and graphs that are incomplete, over all streams
TENSOR_RANK = 32
GRAPH_BYTES = 2 * GIB
GRAPH_NODES = 2_000_000
NAME_CHARS = 4 * KIB
PATTERN_CHARS = 4 * KIB  # also a condition or a slice
RULES = 10_000
PATTERNS = 200  # in all rules together, since each is tried on every tensor
CONDITIONS = 100
RUNS_AHEAD = 10**12
CLIENT_CONNECTIONS = 1_000  # calls in progress on the debugger ports
PAGE_CONNECTIONS = 1_000
REQUEST_BYTES = 16 * MIB  # one HTTP request or WebSocket message
RESPONSE_BYTES = 2 * GIB
