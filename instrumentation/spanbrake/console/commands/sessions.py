"""``spanbrake sessions``."""

import argparse

from spanbrake.console import options
from spanbrake.console.analysis.export import to_json
from spanbrake.console.terminal import print_json, styled, table
from spanbrake.console.text import local_time
from spanbrake.console.views import footnote, name_cell
from spanbrake_exporter.store import Reader

_HEADERS = "SESSION USER STARTED LAST >RUNS >TURNS >FAILURES >TOKENS >COST"


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_limit(parser, 20, "sessions")
    options.add_reading(parser)
    parser.epilog = "Example: spanbrake sessions --since today --env prod"


@options.reads_store
def run(args: argparse.Namespace, reader: Reader) -> int:
    filters, currency = options.filters_of(args), options.currency_of(args)
    sessions = reader.sessions(filters, limit=args.limit)
    if args.json:
        print_json(to_json(sessions))
    elif not sessions:
        options.say_none(reader, filters, "spanbrake.session(...)")
    else:
        rows = (
            [
                styled(session.id, "bold"),
                name_cell(session.user),
                local_time(session.start_ns),
                local_time(session.end_ns),
                f"{session.runs:,}",
                f"{session.turns:,}",
                f"{session.failures:,}",
                f"{session.input_tokens + session.output_tokens:,}",
                currency.format(session.cost_usd, session.cost_incomplete),
            ]
            for session in sessions
        )
        table(_HEADERS.split(), rows)
        footnote(
            f"The last {args.limit:,} (-n for more)." if len(sessions) == args.limit else "",
            "`spanbrake runs --session SESSION` lists the runs of one.",
            currency.note,
        )
    return 0
