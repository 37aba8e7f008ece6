"""`Proxy`: the base class of objects that stand in for the user's loader or dataset."""

from typing import Any


class Proxy:
    """Has every attribute of the original that it does not define itself."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_original":
            raise AttributeError(name)
        return getattr(self._original, name)
