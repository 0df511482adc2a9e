"""Changing what one iterator takes from its loader, without touching the loader."""

from typing import Any


class LoaderView:
    """Has the given attributes, and the loader's others."""

    def __init__(self, loader: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _viewed=loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed, name)
