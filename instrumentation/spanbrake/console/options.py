"""The options that several commands share."""

import argparse
import functools
import math
from collections.abc import Callable
from pathlib import Path

import spanbrake_exporter
from spanbrake.console.analysis.selection import moment_ns
from spanbrake.console.main import CommandError
from spanbrake.console.terminal import say
from spanbrake.console.text import Currency, inert, plural
from spanbrake_exporter.settings import Settings
from spanbrake_exporter.store import Filters, Reader, StoreError


def add_home(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--home", metavar="DIR", help="spanbrake's folder (default: $SPANBRAKE_HOME or the user's)"
    )


def home_of(args: argparse.Namespace) -> Path:
    try:
        return Settings.resolve(home=args.home).home
    except ValueError as error:
        raise CommandError(str(error)) from None


def remote_destinations(settings: Settings) -> list[str]:
    """The names of those that the environment sends spans to, but for the local store."""
    named = settings.destinations
    chosen = spanbrake_exporter.choose_destinations(None, ours=True) if named is None else named
    return [str(name) for name in chosen if name != "local"]


def _add_filters(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("which runs").add_argument
    times = "90m, 12h, 7d, today, 2026-03-01 or 2026-03-01T14:30"
    add("--since", type=_moment, metavar="TIME", help=f"started at or after TIME: {times}")
    add("--until", type=_moment, metavar="TIME", help="started before TIME")
    add("--env", metavar="NAME", help="in this environment")
    add("--session", metavar="ID", help="in this session")
    add("--agent", metavar="NAME", help="whose outermost agent has this name")
    add("--agent-version", metavar="VERSION", help="whose outermost agent has this version")
    add("--outcome", type=str.lower, help="that ended so: completed, failed, loop, budget, ...")


def filters_of(args: argparse.Namespace) -> Filters:
    if None not in (args.since, args.until) and args.since >= args.until:
        raise CommandError("--since must be earlier than --until")
    return Filters(
        args.since, args.until, args.env, args.session, args.agent, args.agent_version, args.outcome
    )


def add_reading(parser: argparse.ArgumentParser, *, json: bool = True) -> None:
    """The options of every command that reads the store."""
    add_home(parser)
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON, with costs in USD")
    _add_filters(parser)
    add = parser.add_argument_group("how costs are shown").add_argument
    add("--currency", type=str.upper, default="USD", metavar="CODE", help="such as EUR")
    add("--rate", type=_number, help="units of that currency to one US dollar")
    add("--vat", type=_number, default=0.0, metavar="PERCENT", help="add this much VAT")


def add_limit(parser: argparse.ArgumentParser, default: int, what: str) -> None:
    parser.add_argument(
        "-n",
        "--limit",
        type=_limit,
        default=default,
        metavar="N",
        help=f"at most N {what}, or 'all' (default: {default})",
    )


def currency_of(args: argparse.Namespace) -> Currency:
    try:
        rate = 1.0 if args.rate is None and args.currency == "USD" else args.rate or 0.0
        return Currency(args.currency, rate, args.vat)
    except ValueError as error:
        raise CommandError(f"{error} (--currency, --rate, --vat)") from None


def reads_store(
    command: Callable[[argparse.Namespace, Reader], int],
) -> Callable[[argparse.Namespace], int]:
    """Give a command the store, and report a store that cannot be read as the user's to mend."""

    @functools.wraps(command)
    def run(args: argparse.Namespace) -> int:
        try:
            return command(args, Reader(home_of(args)))
        except StoreError as error:
            raise CommandError(inert(error)) from None
        except UnicodeEncodeError as error:  # bytes of another encoding, which SQLite refuses
            raise CommandError(f"{error.object!r:.80} is not valid text") from None

    return run


def say_none(reader: Reader, filters: Filters, what: str = "") -> None:
    """Say why there is nothing to show, and what to try. ``what`` is sought within runs."""
    if what and (chosen := reader.count(filters)):
        say(f"No {what} in {plural(chosen, 'run')}.")
    elif stored := reader.count():
        say(f"No run matches. Without filters, `spanbrake runs` lists {plural(stored, 'run')}.")
    else:
        say(f"No runs in {reader.path} yet. Try `spanbrake demo`.")
        say("Your own are kept there if no other destination is set, or if")
        say("SPANBRAKE_DESTINATIONS includes local.")


def _moment(text: str) -> int:
    try:
        return moment_ns(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _number(text: str) -> float:
    try:
        if math.isfinite(value := float(text.strip().removesuffix("%"))):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 18 or 0.92")


def _limit(text: str) -> int:
    if text.lower() == "all":
        return 2**62
    if text.isdecimal() and int(text) > 0:
        return min(int(text), 2**62)
    raise argparse.ArgumentTypeError(f"{text!r} is neither a number above zero nor 'all'")
