"""``spanbrake failures``."""

import argparse
import csv
import io
import json
import sys

from spanbrake.console import options
from spanbrake.console.analysis.export import to_json
from spanbrake.console.analysis.failures import FailureGroup, group_failures
from spanbrake.console.files import write_private
from spanbrake.console.main import CommandError
from spanbrake.console.terminal import print_json, say, styled, table
from spanbrake.console.text import Currency, inert, plural, shorten, spreadsheet_cell
from spanbrake.console.views import footnote, name_cell, short_id
from spanbrake_exporter.store import Failure, Reader


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_limit(parser, 20, "groups")
    parser.add_argument("--type", type=str.lower, help="only this type: transient, loop, ...")
    parser.add_argument("--tool", metavar="NAME", help="only this tool's")
    add = parser.add_argument_group("export every record").add_argument
    for flag, form in (("--jsonl", "JSON Lines"), ("--csv", "CSV")):
        add(flag, nargs="?", const="-", metavar="FILE", help=f"as {form}, to FILE or to stdout")
    options.add_reading(parser)
    parser.epilog = "Example: spanbrake failures --since 7d --jsonl failures.jsonl"


@options.reads_store
def run(args: argparse.Namespace, reader: Reader) -> int:
    filters, currency = options.filters_of(args), options.currency_of(args)
    if [args.jsonl, args.csv, args.json and "-"].count("-") > 1:
        raise CommandError("only one of --json, --jsonl and --csv can go to stdout")
    exporting = args.jsonl or args.csv

    def is_chosen(one: Failure | FailureGroup) -> bool:
        return args.type in (None, one.type) and args.tool in (None, one.tool)

    everything = reader.failures(filters, content=bool(exporting or args.json))
    failures = list(filter(is_chosen, everything))
    # Grouped before they are narrowed, since which failure ended a run depends on the others.
    groups = list(filter(is_chosen, group_failures(everything)))
    if args.jsonl:
        lines = "".join(json.dumps(to_json(failure)) + "\n" for failure in failures)
        _export(args.jsonl, lines, len(failures), "utf-8")
    if args.csv:
        # Excel reads a file as UTF-8 only if it starts with a byte-order mark.
        _export(args.csv, _csv(failures), len(failures), "utf-8-sig")
    if args.json:
        print_json(to_json(groups[: args.limit]))
    elif exporting:
        pass
    elif groups:
        _print(groups, args.limit, currency)
    else:
        options.say_none(reader, filters, "such failures" if args.type or args.tool else "failures")
    return 0


def _print(groups: list[FailureGroup], limit: int, currency: Currency) -> None:
    rows = (
        [
            currency.format(group.lost_usd),
            f"{group.count:,}",
            f"{group.runs:,}",
            f"{group.finished_runs:,}",
            styled(name_cell(group.type), "red" if group.ended_runs else "yellow"),
            name_cell(group.tool),
            name_cell(group.error_type),
            short_id(group.latest.run_id),
            shorten(group.latest.reason, 120),
        ]
        for group in groups[:limit]
    )
    headers = [">LOST", ">TIMES", ">RUNS", ">FINISHED", "TYPE", "TOOL", "ERROR", "LAST RUN", "WHY"]
    table(headers, rows)
    footnote(
        f"{limit:,} of {len(groups):,} groups (-n for more)." if len(groups) > limit else "",
        "LOST is what the runs that it ended had spent. FINISHED runs got past it.",
        currency.note,
    )


def _csv(failures: list[Failure]) -> str:
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(name.removesuffix("_ns") for name in Failure._fields)
    for failure in failures:
        writer.writerow(
            spreadsheet_cell(inert(value, lines=True) if isinstance(value, str) else value)
            for value in to_json(failure).values()
        )
    return output.getvalue()


def _export(target: str, text: str, count: int, encoding: str) -> None:
    if target == "-":
        sys.stdout.buffer.write(text.encode())
    else:
        write_private(target, text.encode(encoding))
        say(f"Wrote {plural(count, 'failure')} to {target}", error=True)
