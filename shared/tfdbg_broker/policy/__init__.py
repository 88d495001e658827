"""Resolves the policy to an action for each tensor. Ingest and the probes share this code."""
