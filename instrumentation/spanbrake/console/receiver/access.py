"""Who may send, look and decide."""

import base64
import hmac
import ipaddress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.requests import Request

from spanbrake.console.receiver.wire import Refusal


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Access:
    token: str = field(repr=False)
    always: bool
    """Whether everything needs the token, or only a decision."""

    def admit(self, request: Request) -> None:
        if self.always:
            self._identify(request)
        # A web page can point a name of its own at this machine, and read what comes back.
        elif not is_loopback(_host_name(request.headers.get("host", ""))):
            raise Refusal(403, "without SPANBRAKE_SERVE_TOKEN, only a loopback host name is served")

    def admit_decider(self, request: Request) -> str | None:
        """Returns the user name that came with the token, if any."""
        self.admit(request)
        # A browser sends the token that it was given with any page's form, so ask whose form it is.
        headers = request.headers
        if "sec-fetch-site" in headers:
            ours = headers["sec-fetch-site"] == "same-origin"
        else:
            origin = headers.get("origin")
            ours = origin is None or origin.partition("://")[2] == headers.get("host")
        if not ours:
            raise Refusal(403, "a decision must come from this server's own page")
        return self._identify(request)

    def _identify(self, request: Request) -> str | None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        user, secret = b"", given.strip().encode()
        if scheme.lower() == "basic":
            try:
                user, _, secret = base64.b64decode(secret).partition(b":")
            except ValueError:
                secret = b""
        if not hmac.compare_digest(secret, self.token.encode()):
            raise Refusal(401, "give the token as a bearer token, or as the password in a browser")
        return user.decode(errors="replace") or None


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
