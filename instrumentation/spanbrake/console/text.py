"""Numbers in words that people read, and users' text made safe to print or export."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

# Control characters, line separators, and the marks that reorder the text after them.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_SYMBOLS = {"USD": "$", "EUR": "€", "GBP": "£", "ILS": "₪", "INR": "₹", "JPY": "¥"}


def inert(text: object, *, lines: bool = False) -> str:
    """Text that cannot move the cursor, retitle the window or reorder what follows it."""
    if lines:
        return "\n".join(map(inert, str(text).replace("\r\n", "\n").split("\n")))
    return _ACTIVE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def spreadsheet_cell(value: object) -> object:
    """A CSV value that a spreadsheet will not run as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


@dataclass(frozen=True)
class Currency:
    """How to show costs, which are kept in US dollars. ``rate`` is units to the dollar."""

    code: str = "USD"
    rate: float = 1.0
    vat_percent: float = 0.0

    def __post_init__(self) -> None:
        if not re.fullmatch("[A-Z]{3}", self.code):
            raise ValueError(f"a currency is three capital letters, such as EUR, not {self.code!r}")
        if self.code == "USD" and self.rate != 1:
            raise ValueError("a rate needs a currency other than USD")
        if not self.rate > 0:
            raise ValueError(f"{self.code} needs a rate above zero: its units to one US dollar")
        if not 0 <= self.vat_percent <= 100:
            raise ValueError("VAT is a percentage from 0 to 100")

    @property
    def factor(self) -> float:
        return self.rate * (1 + self.vat_percent / 100)

    @property
    def symbol(self) -> str:
        return _SYMBOLS.get(self.code, f"{self.code} ")

    @property
    def note(self) -> str:
        """How costs were converted; empty if they were not."""
        parts = [f"in {self.code} at {self.rate:g} to the dollar"] if self.code != "USD" else []
        parts += [f"with {self.vat_percent:g}% VAT"] if self.vat_percent else []
        return f"Costs are {', '.join(parts)}." if parts else ""

    def format(self, usd: float, incomplete: bool = False) -> str:
        """A cost. ``incomplete`` says that some of it had no price."""
        value = usd * self.factor
        if incomplete and not value:
            return "unpriced"
        if 0 < value < 0.00005:
            return f"<{self.symbol}0.0001"
        digits = 2 if value >= 0.1 or not value else 3 if value >= 0.01 else 4
        return f"{self.symbol}{value:,.{digits}f}{'+' if incomplete else ''}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.{1 if 0 < seconds < 0.01 else 0}f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def size(byte_count: float) -> str:
    if byte_count < 1000:
        return f"{byte_count:.0f} B"
    value, unit = (byte_count / 1e3, "KB") if byte_count < 999_500 else (byte_count / 1e6, "MB")
    return f"{value:.{1 if value < 10 else 0}f} {unit}"


def percent(share: float | None) -> str:
    """A share. Only all is 100%, and only none is 0%."""
    if share is None:
        return "-"
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "<0.1%" if share < 0.5 else ">99.9%"
    return f"{share:.1%}" if 0 < share < 0.0995 or 0.99 < share < 1 else f"{share:.0%}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else noun + 's'}"


def shorten(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def local_time(ns: int, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(ns / 1e9).strftime(form)


def iso_time(ns: int) -> str:
    moment = datetime.fromtimestamp(ns / 1e9, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
