"""The programs that `tfdbg-broker demo` debugs. Each runs in a separate process."""
