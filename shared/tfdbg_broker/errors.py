"""The error that every interface reports as a message, without a traceback."""


class UserError(Exception):
    """Invalid input, or a condition that the user can correct. Its message is one line with the cause."""
