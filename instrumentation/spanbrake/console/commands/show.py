"""``spanbrake show``."""

import argparse

from spanbrake.console import options, views
from spanbrake.console.analysis.export import to_json
from spanbrake.console.analysis.run import explain
from spanbrake.console.analysis.selection import find_run
from spanbrake.console.main import CommandError
from spanbrake.console.terminal import print_json
from spanbrake.console.text import inert
from spanbrake_exporter.store import Reader


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        nargs="?",
        default="last",
        metavar="RUN",
        help="the start of a run id or trace id (default: the last run that matches the filters)",
    )
    parser.add_argument("--all", action="store_true", help="show every step of a long run")
    options.add_reading(parser)
    parser.epilog = "Example: spanbrake show --outcome loop"


@options.reads_store
def run(args: argparse.Namespace, reader: Reader) -> int:
    currency = options.currency_of(args)
    try:
        chosen = find_run(reader, args.run, options.filters_of(args))
    except LookupError as error:
        raise CommandError(f"{inert(error)}. `spanbrake runs` lists what is stored.") from None
    found = explain(reader, chosen, currency)
    if args.json:
        print_json(to_json(found))
    else:
        views.print_tree(found, currency, whole=args.all)
        views.print_findings(found)
        views.print_breakdown(found, currency)
        views.footnote(currency.note)
    return 0
