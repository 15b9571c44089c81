"""A pool's settings, checked once at construction."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from typing import Any, TypedDict

from greenpool.core.events import Event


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


@dataclass(frozen=True, slots=True)
class Options:
    """Checked settings. "Off" and "no limit" are both ``math.inf``."""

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

    def __post_init__(self) -> None:
        check_count("max_size", self.max_size, least=1)
        check_count("max_waiters", self.max_waiters)
        check_count("min_idle", self.min_idle)
        if self.min_idle > self.max_size or self.min_idle == math.inf:
            raise ValueError(f"min_idle={self.min_idle!r} exceeds max_size={self.max_size!r}")
        for name in ("borrow_timeout", "connect_grace", "idle_timeout"):
            check_seconds(name, getattr(self, name), zero=True)
        for name in ("connect_timeout", "max_lifetime", "ping_interval", "hold_warning"):
            check_seconds(name, getattr(self, name))
        if not isinstance(self.name, str | None):
            raise TypeError(f"name must be a string, not {self.name!r}")
        if self.listener is not None and not callable(self.listener):
            raise TypeError(f"listener must be callable, not {self.listener!r}")
        if not isinstance(self.load_test, bool):
            raise TypeError(f"load_test must be True or False, not {self.load_test!r}")

    @classmethod
    def parse(cls, given: PoolOptions, base: Options | None = None) -> Options:
        """Check keyword options, and lay them over ``base`` or the defaults.

        ``None`` is accepted where the default is "off".
        """
        settings: dict[str, Any] = {}
        for name, value in given.items():
            if name not in _DEFAULTS:
                hint = "".join(
                    f"; did you mean {m!r}?" for m in get_close_matches(name, _DEFAULTS, 1)
                )
                raise TypeError(f"unknown pool option {name!r}{hint}")
            settings[name] = math.inf if value is None and _DEFAULTS[name] == math.inf else value
        if base is None:
            return cls(**settings)
        return replace(base, **settings) if settings else base


_DEFAULTS = {field.name: field.default for field in fields(Options)}


def check_seconds(name: str, value: object, *, zero: bool = False) -> float:
    """Return ``value`` if it is a usable time, and otherwise raise an error that names it."""
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise TypeError(
            f"{name} must be a number of seconds (math.inf for no limit), not {value!r}"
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
