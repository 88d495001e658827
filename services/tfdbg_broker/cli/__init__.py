"""The `tfdbg-broker` command."""
