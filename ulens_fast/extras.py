"""Naming the extra to install, before any long work starts."""

from __future__ import annotations

import importlib.util


def require_extra(extra: str, *modules: str) -> None:
    """Raises RuntimeError, with the command that installs `extra`, if a module is missing."""
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise RuntimeError(f"This needs {', '.join(missing)}: pip install 'ulens_fast[{extra}]'")
