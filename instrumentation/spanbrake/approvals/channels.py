"""Ways to tell a person that a request waits.

A channel is any callable that takes the request. It returns a choice to decide at once, or None
once the person has been told, and raises if they could not be.
"""

import base64
import hmac
import json
import re
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from spanbrake.approvals.records import Request
from spanbrake.approvals.wording import facts, standing, title
from spanbrake_exporter.faults import logger

type Channel = Callable[[Request], object]

_WEBHOOK_FORMAT = 1
_WEBHOOK_TIMEOUT = 10.0
_WEBHOOK_WAITS = (0.5, 2.0, 8.0)
_LONGEST_WAIT = 60.0
_LONGEST_VALUE_IN_CHAT = 500
# What chat services turn into a mention, or into a link whose label hides its address.
_MARKUP = re.compile(r"<(?=[!@#]|\w+:)|@(?=everyone|here|channel)|(?<=\])\(")


class ChannelError(Exception):
    """A channel failed. The message is ours and holds no URL, so it is safe to log."""


class Inbox:
    """Tells nobody: someone watches ``spanbrake approvals list`` or a page over ``pending()``."""

    def __call__(self, request: Request) -> None:
        logger.info("spanbrake: %s. Request %s waits.", title(request), request.id)


class Webhook:
    """POSTs the request as JSON, signed as the Standard Webhooks specification says."""

    def __init__(self, url: str, secret: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise ValueError("a webhook's URL must be http(s)://host/..., with no user or password")
        if not isinstance(secret, str):
            raise TypeError("a webhook needs a secret, as text")
        secret = secret.strip()
        encoded = secret.removeprefix("whsec_")
        self._url = url.strip()
        self._key = secret.encode() if encoded == secret else base64.b64decode(encoded + "==")
        if len(self._key) < 16:
            raise ValueError("a webhook's secret must hold at least 16 bytes")

    def __call__(self, request: Request) -> None:
        from spanbrake.guard.classify import TRANSIENT, classify

        event = {
            "type": f"spanbrake.{request.kind}.requested",
            "version": _WEBHOOK_FORMAT,
            "timestamp": request.created_at.isoformat(),
            "text": str(request),
            "data": request.to_dict(),
        }
        for wait in (*_WEBHOOK_WAITS, None):
            try:
                return self._post(request.id, json.dumps(event).encode())
            except Exception as error:
                found = classify(error)
                pause = found.retry_after or wait or 0.0
                if found.type != TRANSIENT or wait is None or pause > _LONGEST_WAIT:
                    cause = getattr(error, "reason", error)
                    status = getattr(error, "status", None)
                    what = f"status {status}" if status else type(cause).__name__
                    raise ChannelError(f"the POST ended in {what}") from error
            time.sleep(pause)
        return None

    def _post(self, request_id: str, body: bytes) -> None:
        from urllib import request as http

        class NoRedirects(http.HTTPRedirectHandler):
            # A redirect to a login page would otherwise pass for a delivery.
            def redirect_request(self, *_: Any, **__: Any) -> None:
                return None

        now = int(time.time())
        signature = hmac.digest(self._key, f"{request_id}.{now}.".encode() + body, "sha256")
        headers = {
            "content-type": "application/json",
            "user-agent": "spanbrake",
            "webhook-id": request_id,
            "webhook-timestamp": str(now),
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }
        post = http.Request(self._url, body, headers)
        http.build_opener(NoRedirects).open(post, timeout=_WEBHOOK_TIMEOUT).close()


class Apprise:
    """Sends a message to Slack, Teams, mail or any other service that Apprise has a URL for."""

    def __init__(self, *urls: str) -> None:
        try:
            import apprise
        except ImportError as error:
            raise ImportError("Apprise needs: pip install 'spanbrake[notify]'") from error
        if not urls:
            raise ValueError("Apprise needs at least one URL")
        self._services = [apprise.Apprise() for _ in urls]
        for number, (service, url) in enumerate(zip(self._services, urls, strict=True), 1):
            if not service.add(url):
                raise ValueError(f"Apprise does not understand URL number {number}")

    def __call__(self, request: Request) -> None:
        lines = [
            *facts(request, _LONGEST_VALUE_IN_CHAT),
            standing(request),
            f"spanbrake approvals decide {request.id} CHOICE",
        ]
        heading, body = _inert(title(request)), _inert("\n".join(lines))
        sent = [bool(one.notify(body, heading, body_format="text")) for one in self._services]
        if not any(sent):
            raise ChannelError("no service took the message; the 'apprise' logger says why")


def _inert(text: str) -> str:
    return _MARKUP.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
