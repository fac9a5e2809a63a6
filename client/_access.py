"""A user and its permissions, as Admin returns them. Pickles name this module, so the classes stay in it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Permission:
    """An action such as read, on a kind of resource such as topic. `pattern` is a name, or a prefix and `*`."""

    action: str
    resource: str
    pattern: str


@dataclass(frozen=True, slots=True)
class User:
    """`certificate` is whether a certificate with this common name logs in."""

    name: str
    has_secret: bool
    certificate: bool
    permissions: tuple[Permission, ...]
