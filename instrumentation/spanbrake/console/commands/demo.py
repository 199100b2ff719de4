"""``spanbrake demo``."""

import argparse
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import spanbrake
from spanbrake.console import options, views
from spanbrake.console.analysis.run import explain
from spanbrake.console.files import write_private
from spanbrake.console.main import CommandError
from spanbrake.console.report import build_page
from spanbrake.console.terminal import say, styled
from spanbrake.console.text import Currency, inert
from spanbrake_exporter.settings import Settings, variable
from spanbrake_exporter.store import Filters, Reader

if TYPE_CHECKING:
    import anthropic

_ENVIRONMENT = "demo"
_SCRIPTED = (
    "The Anthropic SDK is real. Its replies are scripted, on this machine, and cost nothing."
)
_LIVE = "The model is real, so it may choose not to loop. The shop and its tools are made up."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--live",
        action="store_true",
        help="use the real API with $ANTHROPIC_API_KEY; each of three runs has a budget of $0.25",
    )
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="the report (default: demo.html in the home folder)"
    )
    options.add_home(parser)


@options.reads_store
def run(args: argparse.Namespace, reader: Reader) -> int:
    home = options.home_of(args)
    settings = Settings.resolve(home=home)
    if settings.disabled:
        raise CommandError("SPANBRAKE_DISABLED is set, so there would be nothing to show")
    if args.live and not variable("ANTHROPIC_API_KEY"):
        raise CommandError("--live needs ANTHROPIC_API_KEY")
    reader.count()  # a store that cannot be used is reported before any money is spent
    remote = options.remote_destinations(settings)
    filters = Filters(environment=_ENVIRONMENT, session=f"demo-{os.urandom(3).hex()}")
    say(_LIVE if args.live else _SCRIPTED)
    import anthropic  # takes a second or two, so after the first words

    try:
        spanbrake.instrument(
            destinations=["local", *remote],
            home=home,
            environment=_ENVIRONMENT,
            # The content is made up, and the report is the better for it.
            capture=None if variable("SPANBRAKE_CAPTURE") else "all",
        )
    except ValueError as error:
        raise CommandError(inert(error)) from None
    try:
        with _client(args.live) as client, spanbrake.session(str(filters.session), user="dana"):
            _play(client, reader, filters)
        delivered = spanbrake.flush(5)
    except anthropic.APIError as error:
        raise CommandError(f"the API call failed: {inert(error)}") from None
    finally:
        spanbrake.shutdown()
    page = Path(args.output or home / "demo.html").absolute()
    write_private(page, build_page(reader, filters).encode())
    say()
    say(f"The runs are kept in {reader.path}, under the environment {_ENVIRONMENT}.")
    if remote and delivered:
        say(f"They were also sent to {' and '.join(remote)}.")
    elif remote:
        problem = f"Not all were delivered to {' and '.join(remote)}. Try `spanbrake doctor`."
        say(styled(problem, "red"), error=True)
    say("Next: spanbrake runs · spanbrake show RUN · spanbrake failures · spanbrake stats")
    say("Report: ", styled(page.as_uri(), "bold"))
    return 0 if delivered else 1


@contextmanager
def _client(live: bool) -> Iterator["anthropic.Anthropic"]:
    import anthropic

    from spanbrake.console.demo_script import reply_to
    from spanbrake.testing import ScriptedServer

    if live:
        with anthropic.Anthropic() as client:
            yield client
    else:
        with ScriptedServer(reply_to) as server, server.client() as client:
            yield client


def _play(client: "anthropic.Anthropic", reader: Reader, filters: Filters) -> None:
    from spanbrake.console.demo_agents import Shop

    shop, currency = Shop(client), Currency()
    scenes = {
        "A healthy run with a sub-agent": shop.answer_a_customer,
        "A run that loops, is warned and is stopped": shop.search_in_circles,
        "A retry, a fallback and an approval (the demo approves for you)": shop.refund_an_order,
    }
    for number, (title, scene) in enumerate(scenes.items(), 1):
        say()
        say(styled(f"── {number}. {title}", "bold"))
        say()
        scene()
        # Only the local copy is awaited here, so that a slow backend does not hold the demo up.
        deadline = time.monotonic() + 15
        while len(runs := reader.runs(filters)) < number or runs[0].outcome == "running":
            if time.monotonic() > deadline:
                raise CommandError(f"the run did not reach {reader.path}. Try `spanbrake doctor`.")
            if spanbrake.flush(0.1) and reader.count(filters) < number:
                raise CommandError("the run was not recorded. Check OTEL_TRACES_SAMPLER.")
        found = explain(reader, runs[0], currency)
        views.print_tree(found, currency)
        views.print_findings(found)
