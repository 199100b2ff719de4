"""``spanbrake events``."""

import argparse

from spanbrake.console import options
from spanbrake.console.analysis.export import to_json
from spanbrake.console.analysis.tree import Node
from spanbrake.console.terminal import Cell, print_json, table
from spanbrake.console.text import Currency, duration, local_time
from spanbrake.console.views import footnote, marks_cell, name_cell, short_id
from spanbrake_exporter import attributes as attr
from spanbrake_exporter.store import Reader, Span

_KINDS = ("agent", "model", "tool", "recovery", "pause", "hook", "event")


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_limit(parser, 50, "spans, the latest")
    parser.add_argument(
        "--kind", choices=_KINDS, action="append", help="only this kind; may be repeated"
    )
    options.add_reading(parser)
    parser.epilog = "Example: spanbrake events --session chat-81 --kind tool"


@options.reads_store
def run(args: argparse.Namespace, reader: Reader) -> int:
    filters, currency = options.filters_of(args), options.currency_of(args)
    spans = reader.latest_spans(filters, limit=args.limit, kinds=args.kind or ())
    if args.json:
        print_json([{"run_id": run_id, **to_json(span)} for run_id, span in spans])
    elif not spans:
        options.say_none(reader, filters, "such spans")
    else:
        headers = ["STARTED", "RUN", "AGENT", "KIND", "NAME", ">TIME", ">COST", ""]
        table(headers, (_row(run_id, span, currency) for run_id, span in spans))
        footnote(
            f"The last {args.limit:,} (-n for more)." if len(spans) == args.limit else "",
            currency.note,
        )
    return 0


def _row(run_id: str, span: Span, currency: Currency) -> list[Cell]:
    node = Node(span, span.kind)
    return [
        local_time(span.start_ns, "%Y-%m-%d %H:%M:%S.%f")[:-3],
        short_id(run_id),
        name_cell(span.text(attr.AGENT_NAME)),
        node.kind,
        name_cell(node.label),
        duration(span.seconds),
        currency.format(span.number(attr.COST), span.unpriced) if node.kind == "model" else "",
        marks_cell(node),
    ]
