"""``spanbrake serve``: the span processor for services in any language, and the live report."""

import argparse
import gc
import logging
import math
import secrets
import signal
import socket
import sys
from contextlib import ExitStack
from importlib.util import find_spec

from spanbrake.console.main import CommandError
from spanbrake.console.options import add_home, home_of, remote_destinations
from spanbrake.console.terminal import say
from spanbrake_exporter.settings import Settings, variable

_TOKEN_VARIABLE = "SPANBRAKE_SERVE_TOKEN"  # never an option, which other users could read
_SHORTEST_TOKEN = 16
_LONGEST_HOLD = 3600
_MOST_CONNECTIONS = 1000
_GRACE_SECONDS = 5


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help=f"any but loopback needs ${_TOKEN_VARIABLE}")
    add("--port", type=_port, default=4319, help="0 takes a free one (default: 4319)")
    add(
        "--hold",
        type=_seconds,
        default=10.0,
        metavar="SECONDS",
        help="how long a span waits for those that ended before it (default: 10)",
    )
    add("--no-store", action="store_true", help="forward only; the report stays empty")
    add_home(parser)


def run(args: argparse.Namespace) -> int:
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise CommandError("this needs an extra: pip install 'spanbrake[serve]'")
    import uvicorn

    from spanbrake.console.receiver.access import Access
    from spanbrake.console.receiver.app import build_app
    from spanbrake.console.receiver.inbox import Inbox, InboxError
    from spanbrake.console.receiver.relay import Relay
    from spanbrake_exporter import DurableSpanProcessor
    from spanbrake_exporter.store import Reader, StoreError

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    settings, home, token = Settings.resolve(), home_of(args), _token(args.host)
    destinations = _destinations(settings, store=not args.no_store)
    access = Access(token or secrets.token_urlsafe(18), always=token is not None)
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(args.host, args.port))
        try:
            inbox = Inbox(home)
            stack.callback(inbox.close)
            processor = DurableSpanProcessor(destinations, home=home)
            stack.callback(processor.shutdown)
            relay = Relay(inbox, processor.submit, hold=args.hold, capture=settings.capture)
            relay.start(Reader(home))
            stack.callback(relay.close)
        except (InboxError, StoreError, ValueError) as error:
            raise CommandError(str(error)) from None
        config = uvicorn.Config(
            build_app(relay, access, home),
            log_level="warning",
            lifespan="off",
            ws="none",
            limit_concurrency=_MOST_CONNECTIONS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        # uvicorn raises the signal again once it has stopped, and what is held must still be sent.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        # Held spans are many, long-lived and free of cycles: looking for those is wasted time.
        gc.freeze()
        gc.set_threshold(100_000, 50, 100)
        host = f"[{args.host}]" if ":" in args.host else args.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        if token is None:
            say(f"To decide approvals, give any user name and this password: {access.token}")
        say(f"Spans go to {', '.join(map(repr, processor.destinations))}.")
        say(f"Send OTLP to {url}/v1/traces. The report is at {url}/")
        sys.stdout.flush()
        uvicorn.Server(config).run([listener])
    return 0


def _token(host: str) -> str | None:
    from spanbrake.console.receiver.access import is_loopback

    token = variable(_TOKEN_VARIABLE)
    if token is None and not is_loopback(host):
        raise CommandError(f"to listen on {host!r}, which is not loopback, set {_TOKEN_VARIABLE}")
    if token is not None and len(token) < _SHORTEST_TOKEN:
        raise CommandError(f"{_TOKEN_VARIABLE} must have at least {_SHORTEST_TOKEN} characters")
    return token


def _destinations(settings: Settings, *, store: bool) -> list[str]:
    if settings.disabled:
        raise CommandError("SPANBRAKE_DISABLED is set, so every span would be thrown away")
    names = remote_destinations(settings) + ["local"] * store
    if not names:
        raise CommandError("--no-store needs a destination, such as OTEL_EXPORTER_OTLP_ENDPOINT")
    return names


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise CommandError(f"cannot listen on {host!r}, port {port}: {error.strerror}") from None
    # Connections inherit this. Without it, an answer in two writes waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _port(text: str) -> int:
    if text.isdecimal() and int(text) < 65536:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if 0 <= seconds <= _LONGEST_HOLD:
        return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is not from 0 to {_LONGEST_HOLD} seconds")
