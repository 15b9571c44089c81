"""A pool's settings, checked once at construction."""

import math
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any, NamedTuple, TypedDict

from greenpool.core.events import Event
from greenpool.core.redact import redact


class PoolOptions(TypedDict, total=False):
    """The keyword options of a pool, for annotating code that passes them on."""

    max_size: int | float
    min_idle: int
    borrow_timeout: float
    connect_timeout: float
    connect_grace: float
    max_lifetime: float
    idle_timeout: float
    ping_interval: float | None
    max_waiters: int | float | None
    name: str | None
    hold_warning: float | None
    listener: Callable[[Event], object] | None
    load_test: bool


class Options(NamedTuple):
    """Settings, which ``parse`` checks. "Off" and "no limit" are both ``math.inf``."""

    max_size: float = 10
    min_idle: int = 0
    borrow_timeout: float = 30.0
    connect_timeout: float = 5.0
    connect_grace: float = 30.0
    max_lifetime: float = 600.0
    idle_timeout: float = 50.0
    ping_interval: float = math.inf
    max_waiters: float = math.inf
    name: str | None = None
    hold_warning: float = math.inf
    listener: Callable[[Event], object] | None = None
    load_test: bool = False

    @classmethod
    def parse(cls, given: PoolOptions, base: Options | None = None) -> Options:
        """Check keyword options, and lay them over ``base`` or the defaults."""
        options = base or cls()
        if given:
            options = options._replace(**{name: _checked(name, v) for name, v in given.items()})
        least, most = options.min_idle, options.max_size
        if least > most or least == math.inf:
            raise ValueError(f"min_idle={least!r} exceeds max_size={most!r}")
        return options


def _checked(name: str, value: Any) -> Any:
    """Return an option's value. ``None`` is accepted where the default is "off"."""
    defaults = Options._field_defaults
    if name not in defaults:
        hint = "".join(f"; did you mean {m!r}?" for m in get_close_matches(name, defaults, 1))
        raise TypeError(f"unknown pool option {name!r}{hint}")
    if value is None and defaults[name] in (None, math.inf):
        return defaults[name]
    if name in ("max_size", "min_idle", "max_waiters"):
        check_count(name, value, least=1 if name == "max_size" else 0)
    elif name not in ("name", "listener", "load_test"):
        check_seconds(name, value, zero=name in ("borrow_timeout", "connect_grace", "idle_timeout"))
    elif name == "name" and not isinstance(value, str):
        raise TypeError(f"name must be a string, not {value!r}")
    elif name == "listener" and not callable(value):
        raise TypeError(f"listener must be callable, not {value!r}")
    elif name == "load_test" and not isinstance(value, bool):
        raise TypeError(f"load_test must be True or False, not {value!r}")
    return value


def check_seconds(name: str, value: object, *, zero: bool = False) -> float:
    """Return ``value`` if it is a usable time, and otherwise raise an error that names it."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        shown = redact(value) if isinstance(value, str) else value  # it may be a misplaced URI
        raise TypeError(
            f"{name} must be a number of seconds (math.inf for no limit), not {shown!r}"
        )
    if not (value > 0 or (zero and value == 0)):
        bound = "zero or more" if zero else "more than zero"
        raise ValueError(f"{name} must be {bound} seconds, not {value!r}")
    return value


def check_count(name: str, value: object, *, least: int = 0) -> None:
    """Raise unless ``value`` is ``math.inf`` or a whole number of at least ``least``."""
    if value == math.inf:
        return
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value!r}")
