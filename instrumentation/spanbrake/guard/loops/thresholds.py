"""At which try a loop draws a warning, and at which a stop."""

from dataclasses import dataclass, fields
from typing import NamedTuple


class Limits(NamedTuple):
    """``Thresholds`` with every value filled in."""

    warn_at: int = 3
    stop_at: int = 6
    streak_stop_at: int = 5
    error_stop_at: int = 4
    similar_stop_at: int = 5
    poll_warn_at: int = 20
    poll_stop_at: int = 40
    polling: bool = False
    exempt: bool = False

    def stop_for(self, *, in_a_row: bool, failing: bool) -> int:
        """The try at which a call that got its answer before is stopped."""
        if not in_a_row:
            return self.stop_at
        return self.error_stop_at if failing else self.streak_stop_at

    @property
    def first_at(self) -> int:
        """The earliest try at which a repeat can draw anything."""
        return min(self.warn_at, self.poll_warn_at, self.streak_stop_at, self.error_stop_at)


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """Thresholds for one tool. Each number is a try, counted from 1, and None inherits.

    ``stop_at`` is for an unchanged call. Three narrower cases stop sooner: ``streak_stop_at`` when
    nothing else came between the tries, ``error_stop_at`` when they also failed, and
    ``similar_stop_at`` for a slight variation of failing calls. Setting ``stop_at`` sets those too.
    ``polling`` gives the tool the polling allowance, and ``exempt`` lets every call of it through.
    """

    warn_at: int | None = None
    stop_at: int | None = None
    streak_stop_at: int | None = None
    error_stop_at: int | None = None
    similar_stop_at: int | None = None
    poll_warn_at: int | None = None
    poll_stop_at: int | None = None
    polling: bool = False
    exempt: bool = False

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not field.name.endswith("_at"):
                if not isinstance(value, bool):
                    raise TypeError(f"{field.name} must be True or False, not {value!r}")
            elif value is not None:
                require_try(field.name, value)
        for warn, stop in (
            ("warn_at", "stop_at"),
            ("warn_at", "streak_stop_at"),
            ("warn_at", "error_stop_at"),
            ("warn_at", "similar_stop_at"),
            ("poll_warn_at", "poll_stop_at"),
        ):
            first, second = getattr(self, warn), getattr(self, stop)
            if first and second and first > second:
                raise ValueError(f"{warn} ({first}) must not be later than {stop} ({second})")

    def over(self, base: Limits) -> Limits:
        """Fill the gaps from ``base``, moving an inherited value where it would be out of order."""
        warn_at, stop_at = _pair(self.warn_at, self.stop_at, base.warn_at, base.stop_at)
        polls = _pair(self.poll_warn_at, self.poll_stop_at, base.poll_warn_at, base.poll_stop_at)
        moved = stop_at - base.stop_at
        return Limits(
            warn_at,
            stop_at,
            self.streak_stop_at or self.stop_at or base.streak_stop_at + moved,
            self.error_stop_at or self.stop_at or base.error_stop_at + moved,
            self.similar_stop_at or self.stop_at or base.similar_stop_at + moved,
            *polls,
            self.polling,
            self.exempt,
        )


def require_try(name: str, value: object) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < 2:
        raise ValueError(f"{name} must be 2 or more, not {value}: a first try is never a repeat")


def _pair(warn: int | None, stop: int | None, base_warn: int, base_stop: int) -> tuple[int, int]:
    warn = warn or min(base_warn, max(2, (stop or base_stop + 1) - 1))
    return warn, stop or base_stop + max(0, warn - base_warn)
