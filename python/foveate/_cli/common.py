"""What the subcommands share."""

from rich.console import Console


class UsageError(Exception):
    """The command cannot start with these arguments. Ends the program with status 2."""


def plain_console(*, stderr: bool = False) -> Console:
    """Prints text as it is: paths and error messages may hold what looks like rich's markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
