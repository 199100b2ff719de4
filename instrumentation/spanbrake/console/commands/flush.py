"""``spanbrake flush``: send what other processes left in the spool."""

import argparse
import math
import time

from spanbrake.console.main import CommandError
from spanbrake.console.options import add_home, home_of
from spanbrake.console.terminal import print_json, say
from spanbrake.console.text import inert, plural
from spanbrake_exporter import DurableSpanProcessor, Local, Stats, health
from spanbrake_exporter.settings import Settings, positive
from spanbrake_exporter.spool import Route, SpoolError

_ROUND_SECONDS = 3.0
_USUAL_TIMEOUT = 60.0


def configure(parser: argparse.ArgumentParser) -> None:
    add_home(parser)
    add = parser.add_argument
    add("--wait", action="store_true", help="keep trying while a destination is down")
    add(
        "--timeout",
        type=positive,
        metavar="SECONDS",
        help=f"give up after this long (default: {_USUAL_TIMEOUT:g}, or never with --wait)",
    )
    add(
        "--adopt",
        action="store_true",
        help="also send spans that were saved for the same address under other credentials",
    )
    add("--json", action="store_true", help="print JSON")
    parser.epilog = (
        "Run it with the application's variables. The exit code is 1 if any span is unsent."
    )


def run(args: argparse.Namespace) -> int:
    settings = Settings.resolve(home=home_of(args))
    if settings.disabled:
        raise CommandError("SPANBRAKE_DISABLED is set, so nothing may be sent")
    destinations = [*health.destinations_in_force(settings), Local()]
    spool = health.open_spool(settings)
    try:
        spool.depths()  # an unreadable spool is an error here, not a reason to go on in memory
        for destination in destinations if args.adopt else ():
            spool.adopt(Route.to(destination))
        processor = DurableSpanProcessor(destinations, home=settings.home, exit_timeout=1)
        try:
            _drain(
                processor, args.wait, args.timeout or (math.inf if args.wait else _USUAL_TIMEOUT)
            )
        finally:
            processor.shutdown()
        left = spool.depths()
    except SpoolError as error:
        raise CommandError(inert(error)) from None
    stats = processor.stats()
    waiting = sum(depth.spans for depth in left)
    if args.json:
        counts = {"sent": stats.sent, "dropped": stats.dropped, "waiting": waiting}
        print_json({**counts, "troubles": stats.troubles})
    else:
        _print(stats, [health.check_depth(depth, destinations) for depth in left], args.wait)
    return 1 if waiting or stats.dropped else 0


def _drain(processor: DurableSpanProcessor, wait: bool, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    before = Stats()
    while (now := time.monotonic()) < deadline:
        round_ends = min(now + _ROUND_SECONDS, deadline)
        if processor.force_flush((round_ends - now) * 1000):
            return
        stats = processor.stats()
        if sum(stats.sent.values()) == sum(before.sent.values()) and stats.troubles:
            if not wait or stats.misconfigured == stats.troubles.keys():
                return
            time.sleep(max(round_ends - time.monotonic(), 0))
        before = stats


def _print(stats: Stats, left: list[health.Check], has_waited: bool) -> None:
    for name, spans in stats.sent.items():
        if spans:
            say(f"Sent {plural(spans, 'span')} to {name}.")
    for reason, spans in stats.dropped.items():
        say(f"Dropped {plural(spans, 'span')}: {reason}.")
    for check in left:
        is_hopeless = stats.misconfigured or has_waited
        is_repeat = is_hopeless and "--wait" in check.next_step
        say(f"Unsent {check.detail}. ", "See `spanbrake doctor`." if is_repeat else check.next_step)
    if not left:
        say("The spool is empty.")
