"""The error that a user can put right."""


class UsageError(Exception):
    """Stops a command, with one line for each thing that the user has to put right."""
