"""The `foveate` command."""

import argparse
from collections.abc import Sequence

from foveate._cli import bench, build, cache, info, record, selftest, upgrade
from foveate._cli.errors import UsageError

_COMMANDS = {
    "info": info,
    "selftest": selftest,
    "bench": bench,
    "build": build,
    "upgrade": upgrade,
    "record": record,
    "cache": cache,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="foveate",
        description="Inspect and measure Foveate, and build its kernels ahead of time.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        summary = command.SUMMARY
        command.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    arguments = parser.parse_args(argv)
    try:
        status: int = _COMMANDS[arguments.command].run(arguments)
    except UsageError as error:
        subparsers.choices[arguments.command].error(str(error))
    return status
