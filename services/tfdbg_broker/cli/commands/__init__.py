"""One module per command, with `configure_parser(parser)` and `run_command(arguments) -> exit code`."""
