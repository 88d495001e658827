"""Serves HTTP, the WebSocket and the page. It has no debugging state and never writes to the store."""
