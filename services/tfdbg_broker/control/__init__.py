"""Owns the policy, and relays commands to ingest and state to the gateway."""
