"""``spanbrake approvals``: see what waits for a person, and answer it."""

import argparse

from spanbrake.approvals import Request, StoreError, UnknownRequest, decide, lookup
from spanbrake.approvals.api import opened
from spanbrake.approvals.terminal import local_user
from spanbrake.approvals.wording import describe
from spanbrake.console.main import CommandError
from spanbrake.console.terminal import print_json

_LATEST = 200
_LONGEST_VALUE_IN_LIST = 200


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(all=False, json=False, home=None, url=None)
    actions = parser.add_subparsers(dest="action", metavar="ACTION")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        one = actions.add_parser(name, help=summary, description=summary)
        if name != "list":
            one.add_argument("id", help="the request's id")
        one.add_argument("--home", help="where the local store is (default: SPANBRAKE_HOME)")
        one.add_argument("--url", help="the store's URL (default: SPANBRAKE_APPROVALS_URL)")
        one.add_argument("--json", action="store_true", help="print JSON")
        return one

    listing = action("list", "list the requests that wait, oldest first")
    listing.add_argument("--all", action="store_true", help=f"the last {_LATEST}, in any state")
    action("show", "show one request in full")
    approve = action("approve", "let the call run, once")
    reject = action("reject", "refuse the call")
    other = action("decide", "answer with any choice that the request offers")
    other.add_argument("choice", help="approve or reject; retry, skip or abort")
    for one in (approve, reject, other):
        one.add_argument("--by", help="who decides (default: your login name)")
        one.add_argument("--note", help="why")


def run(args: argparse.Namespace) -> int:
    try:
        if args.action in (None, "list"):
            return _list(args)
        if args.action == "show":
            request = lookup(args.id, url=args.url, home=args.home)
            if args.json:
                print_json(request.to_dict())
            else:
                print(request)
            return 0
        return _decide(args)
    except (StoreError, UnknownRequest, ValueError) as error:
        raise CommandError(str(error)) from error


def _list(args: argparse.Namespace) -> int:
    requests: list[Request] = []
    with opened(args.url, args.home) as store:
        if store:
            requests = store.latest(_LATEST) if args.all else store.pending()
    if args.json:
        print_json([request.to_dict() for request in requests])
    elif requests:
        print("\n\n".join(describe(request, _LONGEST_VALUE_IN_LIST) for request in requests))
    elif store:
        print(f"Nothing {'is stored' if args.all else 'waits'} in {store.name}.")
    else:
        print("Nothing waits: no run has asked here. For another store, give --home or --url.")
    return 0


def _decide(args: argparse.Namespace) -> int:
    choice = args.choice.strip().lower() if args.action == "decide" else args.action
    by = args.by or local_user()
    receipt = decide(args.id, choice, by=by, note=args.note, url=args.url, home=args.home)
    if args.json:
        print_json({"applied": receipt.applied, **receipt.request.to_dict()})
    else:
        print(receipt)
    # Repeating an answer is harmless. Learning that another one stands is news for a script.
    return 0 if receipt.request.choice == choice else 1
