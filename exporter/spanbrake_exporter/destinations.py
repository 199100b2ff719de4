"""Where spans go, and how the environment chooses among them."""

import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, unquote, urlsplit

from spanbrake_exporter import _langfuse_sdk
from spanbrake_exporter.faults import warn_once
from spanbrake_exporter.settings import one_of, positive, variable

if TYPE_CHECKING:
    from spanbrake_exporter._transports import Transport

_LANGFUSE_KEYS = ("LANGFUSE_PUBLIC_KEY", "LANGFUSE_SECRET_KEY")


class Destination:
    """What the three kinds have in common."""

    name: str
    address: str  # safe to show and to store
    account: str = ""  # tells apart two tenants of one address; may be secret
    max_request_bytes: int
    max_span_bytes: int  # a span above this is trimmed; one above a request's size travels alone

    def connect(self, home: Path) -> "Transport":
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{self.name} ({self.address})"


class Local(Destination):
    """The SQLite store under ``home`` that the ``spanbrake`` command reads."""

    name = "local"
    address = "the local store"
    max_request_bytes = 4_000_000  # a request takes several times its size in memory to store
    max_span_bytes = 8_000_000

    def connect(self, home: Path) -> "Transport":
        from spanbrake_exporter._transports import LocalTransport

        return LocalTransport(home)


class Otlp(Destination):
    """An OTLP backend or Collector.

    Without ``endpoint``, whatever is not given comes from the ``OTEL_EXPORTER_OTLP_*`` variables.
    With it, none of them is read, so that one backend's key never reaches another. An HTTP endpoint
    with no path gets ``/v1/traces``.
    """

    def __init__(
        self,
        endpoint: str | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        protocol: str | None = None,
        compression: str | None = None,
        timeout: float | None = None,
        certificate: str | None = None,
        client_certificate: str | None = None,
        client_key: str | None = None,
        # The smallest limit among the common backends, and Kafka's.
        max_request_bytes: int = 1_000_000,
        name: str = "otlp",
    ) -> None:
        def option[T](label: str, given: object, parse: Callable[..., T], default: T) -> T:
            if given is not None:
                return _argument(label, given, parse)
            return default if endpoint is not None else _otlp_option(label, parse, default)

        protocols = one_of("http/protobuf", "grpc")
        self.name = name.lower()
        self.protocol = option("protocol", protocol, protocols, "http/protobuf")
        self.compression = option("compression", compression, one_of("gzip", "none"), "none")
        self.timeout = option("timeout", timeout, positive, 10.0)
        self.headers: dict[str, str] = option("headers", headers, _headers, {})
        self.certificate = option("certificate", certificate, _file, None)
        self.client_certificate = option("client_certificate", client_certificate, _file, None)
        self.client_key = option("client_key", client_key, _file, None)
        self.max_request_bytes = int(_argument("max_request_bytes", max_request_bytes, positive))
        self.max_span_bytes = self.max_request_bytes
        is_grpc = self.protocol == "grpc"
        if is_grpc and find_spec("grpc") is None:
            raise ValueError("OTLP over gRPC needs an extra: pip install 'spanbrake[grpc]'")
        source, text = ("endpoint", endpoint) if endpoint is not None else _otlp_endpoint(is_grpc)
        if is_grpc and "://" not in text:
            insecure = option("insecure", None, one_of("true", "false"), "false") == "true"
            text = f"{'http' if insecure else 'https'}://{text}"
        url = _url(source, text)
        if source == "endpoint" and not is_grpc and url.path in ("", "/"):
            url = url._replace(path="/v1/traces")
        if url.username is not None:
            login = _basic(unquote(url.username), unquote(url.password or ""))
            self.headers = {"authorization": login, **self.headers}
        url = url._replace(netloc=url.netloc.rpartition("@")[2], fragment="")
        self.url = url.geturl()
        self.address = url._replace(query="").geturl()
        self.account = repr((url.query, sorted(self.headers.items())))

    def connect(self, home: Path) -> "Transport":
        from spanbrake_exporter._transports import GrpcTransport, HttpTransport

        return GrpcTransport(self) if self.protocol == "grpc" else HttpTransport(self)


class Langfuse(Otlp):
    """A Langfuse project. Whatever is not given comes from the ``LANGFUSE_*`` variables."""

    def __init__(
        self,
        public_key: str | None = None,
        secret_key: str | None = None,
        *,
        base_url: str | None = None,
        release: str | None = None,
        timeout: float = 10.0,
        certificate: str | None = None,
        name: str = "langfuse",
    ) -> None:
        public_key = public_key or variable("LANGFUSE_PUBLIC_KEY")
        secret_key = secret_key or variable("LANGFUSE_SECRET_KEY")
        if not public_key or not secret_key:
            keys = zip(_LANGFUSE_KEYS, (public_key, secret_key), strict=True)
            lacking = " and ".join(key for key, value in keys if not value)
            raise ValueError(f"the langfuse destination needs {lacking}")
        sources = {
            "base_url": base_url,
            "LANGFUSE_BASE_URL": variable("LANGFUSE_BASE_URL"),
            "LANGFUSE_HOST": variable("LANGFUSE_HOST"),
            "the default": "https://cloud.langfuse.com",
        }
        base = next(_url(source, text) for source, text in sources.items() if text)
        super().__init__(
            f"{base.geturl().rstrip('/')}/api/public/otel/v1/traces",
            headers={
                "authorization": _basic(public_key, secret_key),
                "x-langfuse-ingestion-version": "4",  # without it, spans can take minutes to show
            },
            compression="gzip",
            timeout=timeout,
            certificate=certificate,
            max_request_bytes=3_500_000,  # Langfuse Cloud takes 5 MB
            name=name,
        )
        self.public_key = self.account = public_key
        self.release = release or variable("LANGFUSE_RELEASE")


def configure(destinations: Iterable[str | Destination]) -> list[Destination]:
    """Destination objects for names and objects alike."""
    kinds: dict[str, Callable[[], Destination]] = {
        "langfuse": Langfuse,
        "otlp": Otlp,
        "local": Local,
    }
    configured = [kinds[item]() if isinstance(item, str) else item for item in destinations]
    # The same backend named twice would get every span twice.
    return list({(each.address, each.account): each for each in configured}.values())


def choose_destinations(provider: object, *, ours: bool) -> list[str]:
    """The destinations that the environment asks for, such that nothing is sent twice.

    ``ours`` says that nobody else has put exporters on ``provider``.
    """
    exporters = _standard_exporters()
    if exporters == {"none"} or (variable("OTEL_SDK_DISABLED") or "").lower() == "true":
        return []
    chosen = []
    langfuse_is_on = (variable("LANGFUSE_TRACING_ENABLED") or "").lower() != "false"
    has_sdk = variable("LANGFUSE_PUBLIC_KEY") in _langfuse_sdk.projects_on(provider)
    if any(map(variable, _LANGFUSE_KEYS)) and langfuse_is_on and not has_sdk:
        chosen += _if_usable("langfuse")
    endpoint = _otlp_variable("endpoint")[1] or ""
    is_langfuse_again = bool(chosen) and "/api/public/otel" in endpoint
    if ours and not is_langfuse_again and ("otlp" in exporters if exporters else endpoint):
        chosen += _if_usable("otlp")
    return chosen or (["local"] if ours and not has_sdk else [])


def _if_usable(name: str) -> list[str]:
    try:
        configure([name])
    except ValueError as error:
        warn_once(f"No spans go to {name}: {error}.")
        return []
    return [name]


def _standard_exporters() -> set[str]:
    return set((variable("OTEL_TRACES_EXPORTER") or "").lower().replace(",", " ").split())


def _otlp_variable(label: str) -> tuple[str, str | None]:
    name = f"OTEL_EXPORTER_OTLP_TRACES_{label.upper()}"
    if variable(name) is None:
        name = f"OTEL_EXPORTER_OTLP_{label.upper()}"
    return name, variable(name)


def _otlp_option[T](label: str, parse: Callable[..., T], default: T) -> T:
    name, text = _otlp_variable(label)
    try:
        return default if text is None else parse(text)
    except ValueError as error:
        warn_once(f"{name} is ignored: it {error}.")
        return default


def _otlp_endpoint(is_grpc: bool) -> tuple[str, str]:
    name, text = _otlp_variable("endpoint")
    if text is None:
        if "otlp" not in _standard_exporters():
            raise ValueError(f"the otlp destination needs {name}")
        text = "http://localhost:4317" if is_grpc else "http://localhost:4318"
    if not is_grpc and "TRACES" not in name:
        url = _url(name, text)
        text = url._replace(path=f"{url.path.rstrip('/')}/v1/traces").geturl()
    return name, text


def _argument[T](label: str, given: object, parse: Callable[..., T]) -> T:
    try:
        return parse(given)
    except ValueError as error:
        raise ValueError(f"{label} {error}") from None


def _url(source: str, text: str) -> SplitResult:
    try:
        url = urlsplit(text.strip())
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    except ValueError:
        pass
    # The text is not quoted, since it may hold a password.
    raise ValueError(f"{source} must be a URL that begins with http:// or https://")


def _headers(given: str | Mapping[str, str]) -> dict[str, str]:
    pairs: Iterable[tuple[str, str]]
    if isinstance(given, str):
        entries = [entry.partition("=") for entry in given.split(",") if entry.strip()]
        if not all(sign for _, sign, _ in entries):
            raise ValueError("must be name=value pairs with commas between them")
        pairs = [(unquote(name), unquote(value)) for name, _, value in entries]
    else:
        pairs = given.items()
    headers = {str(name).strip().lower(): str(value).strip() for name, value in pairs}
    for name, value in headers.items():
        if not re.fullmatch(r"[a-z0-9_.-]+", name) or not re.fullmatch(r"[ -~]*", value):
            raise ValueError("must have plain names, and values in printable ASCII")
    return headers


def _file(path: str) -> str | None:
    if not Path(path).is_file():
        raise ValueError(f"must name a file, and there is none at {path}")
    return str(Path(path).absolute())


def _basic(user: str, password: str) -> str:
    return f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}"
