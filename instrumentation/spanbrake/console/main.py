"""The ``spanbrake`` command.

Each command is a module in ``commands`` with ``configure(parser)`` and ``run(args) -> int``. Only
the one that is asked for is imported, so that none pays for another's libraries.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

COMMANDS = {
    "demo": "run three example agents and write their report, with no key or network",
    "runs": "list stored runs",
    "show": "show one run's tree, and where its money and time went",
    "sessions": "list sessions with their totals",
    "events": "list stored spans in time order",
    "failures": "group failures and rank them by cost",
    "stats": "show reliability and cost over time",
    "report": "write a self-contained HTML report",
    "replay": "run the loop detector over recorded runs",
    "approvals": "list and decide requests that wait for a person",
    "flush": "send the spans that wait in the spool",
    "doctor": "check the settings, destinations and spool",
    "serve": "receive OTLP from any language, and serve the report live",
}


class CommandError(Exception):
    """Something that the user can put right. It is printed without a traceback; exit code 2."""


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"spanbrake {version('spanbrake')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="spanbrake", description="See what your agents did, what it cost and why they stopped."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:
            module = import_module(f"spanbrake.console.commands.{name}")
            module.configure(subparser)
    args = parser.parse_args(words)
    if args.command is None:
        parser.print_help()
        return 0
    try:
        code: int = module.run(args)
        sys.stdout.flush()
    except CommandError as error:
        print(f"spanbrake {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python flushes stdout again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return code
