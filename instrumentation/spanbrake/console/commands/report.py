"""``spanbrake report``."""

import argparse
import sys

from spanbrake.console import options
from spanbrake.console.files import write_private
from spanbrake.console.report import DEFAULT_MAX_RUNS, build_page
from spanbrake.console.terminal import say
from spanbrake.console.text import plural, size
from spanbrake_exporter.store import Reader


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        default="spanbrake-report.html",
        metavar="FILE",
        help="where to write it, or - for stdout (default: %(default)s)",
    )
    options.add_limit(parser, DEFAULT_MAX_RUNS, "runs with their steps; totals cover every run")
    options.add_reading(parser, json=False)
    parser.epilog = "Example: spanbrake report --since 7d --env prod -o week.html"


@options.reads_store
def run(args: argparse.Namespace, reader: Reader) -> int:
    filters, currency = options.filters_of(args), options.currency_of(args)
    page = build_page(reader, filters, currency=currency, max_runs=args.limit).encode()
    if args.output == "-":
        sys.stdout.buffer.write(page)
        return 0
    write_private(args.output, page)
    runs = reader.count(filters)
    say(f"Wrote {args.output} ({plural(runs, 'run')}, {size(len(page))})")
    if not runs:
        options.say_none(reader, filters)
    return 0
