"""A config that raises where a plain dict would hand out a wrong default."""

from collections.abc import Callable, Collection, Mapping
from typing import Any


class GuardedConfig(dict[str, Any]):
    """A dict that raises `refusal(key)` on any attempt to read one of the `withheld` keys."""

    def __init__(
        self,
        values: Mapping[str, Any],
        withheld: Collection[str],
        refusal: Callable[[str], Exception],
    ) -> None:
        super().__init__({key: value for key, value in values.items() if key not in withheld})
        self._withheld = withheld
        self._refusal = refusal

    def _check(self, *keys: Any) -> None:
        for key in keys:
            if key in self._withheld and not super().__contains__(key):
                raise self._refusal(key)

    def __missing__(self, key: str) -> Any:
        self._check(key)
        raise KeyError(key)

    def __reduce__(self) -> tuple[Any, ...]:
        # A dataset may keep its config, and be pickled for a loader subprocess.
        return GuardedConfig, (dict(super().items()), self._withheld, self._refusal)


def _guard(name: str, whole: bool) -> None:
    """Makes a method of dict check its key first, or all withheld keys if it reads the `whole`."""
    method = getattr(dict, name)

    def guarded(self: GuardedConfig, *args: Any) -> Any:
        self._check(*(self._withheld if whole else args[:1]))
        return method(self, *args)

    setattr(GuardedConfig, name, guarded)


for _name in ("get", "pop", "setdefault", "__contains__"):
    _guard(_name, whole=False)
# These also cover `f(**config)`.
for _name in ("keys", "values", "items", "copy", "__iter__", "__or__"):
    _guard(_name, whole=True)
