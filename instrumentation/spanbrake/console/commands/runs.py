"""``spanbrake runs``."""

import argparse

from spanbrake.console import options
from spanbrake.console.analysis.export import to_json
from spanbrake.console.terminal import print_json, styled, table
from spanbrake.console.text import duration, local_time
from spanbrake.console.views import footnote, name_cell, outcome_cell, short_id
from spanbrake_exporter.store import Reader
from spanbrake_exporter.store.reader import ORDERS

_HEADERS = "RUN STARTED AGENT ENV OUTCOME >TURNS >TOOLS >TOKENS >COST >TIME SESSION"


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_limit(parser, 20, "runs")
    parser.add_argument(
        "--sort", choices=ORDERS, default="start", help="largest first (default: start)"
    )
    options.add_reading(parser)
    parser.epilog = "Example: spanbrake runs --since 7d --sort cost"


@options.reads_store
def run(args: argparse.Namespace, reader: Reader) -> int:
    filters, currency = options.filters_of(args), options.currency_of(args)
    runs = reader.runs(filters, limit=args.limit, order=args.sort)
    if args.json:
        print_json(to_json(runs))
    elif not runs:
        options.say_none(reader, filters)
    else:
        rows = (
            [
                styled(short_id(run.id), "bold"),
                local_time(run.start_ns),
                name_cell(run.agent),
                name_cell(run.environment),
                outcome_cell(run.outcome),
                f"{run.turns:,}",
                f"{run.tool_calls:,}",
                f"{run.input_tokens + run.output_tokens:,}",
                currency.format(run.cost_usd, run.cost_incomplete),
                duration(run.seconds),
                name_cell(run.session),
            ]
            for run in runs
        )
        table(_HEADERS.split(), rows)
        total = reader.count(filters) if len(runs) == args.limit else 0
        footnote(
            f"{len(runs):,} of {total:,} runs (-n for more)." if total > len(runs) else "",
            "`spanbrake show RUN` explains one.",
            currency.note,
        )
    return 0
