"""How a subcommand refuses its arguments."""


class UsageError(Exception):
    """The command cannot start with these arguments. Ends the program with status 2."""
