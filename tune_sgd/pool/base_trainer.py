"""`BaseTrainer`: what `PyTorchTrainer` and `DistributedSGD` share."""

import dataclasses
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, Self

from tune_sgd.pool.launchers.base import Launcher
from tune_sgd.pool.pool import Pool
from tune_sgd.pool.script_switches import script_switches
from tune_sgd.pool.session import RunnerT, Session
from tune_sgd.settings.checks import function_of
from tune_sgd.settings.groups import PoolSettings
from tune_sgd.settings.sources import SettingsSource, resolve
from tune_sgd.utils.serialization import Serialized, load_on_cpu
from tune_sgd.utils.timeline import write_chrome_trace


class BaseTrainer(Generic[RunnerT]):
    """Launches a pool for one run, and ends it."""

    def __init__(self, group: Any, source: SettingsSource, replicas_per_machine: int = 1) -> None:
        self._launch(group, [source], replicas_per_machine)
        self._session.start()

    def _launch(self, group: Any, sources: list[SettingsSource], replicas_per_machine: int) -> None:
        self._replicas_per_machine = replicas_per_machine
        sources = [each.serialize(self._launcher_class().serialized) for each in sources]
        spec = resolve(group, *sources, default_seed=secrets.randbits(31))
        spec = dataclasses.replace(spec, switches=script_switches())
        self._session: Session[RunnerT] = Session(Pool(self._new_launcher(spec.pool), spec), spec)

    @contextmanager
    def timeline(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Writes a Chrome trace of the calls made inside the block, with a row for each rank."""
        self._session.read(lambda runner: runner.timeline.start())
        try:
            yield
        finally:
            if not self._session.is_closed:
                write_chrome_trace(path, self._session.read(lambda runner: runner.timeline.stop()))

    def shutdown(self, force: bool = False) -> None:
        """Ends the replicas and frees their resources. `force` does not let them tidy up first."""
        self._session.close(force)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    @staticmethod
    def _launcher_class() -> type[Launcher]:
        """Imports Ray only when asked, so that a subclass with another launcher never does."""
        from tune_sgd.pool.launchers.ray_actors import RayLauncher

        return RayLauncher

    def _new_launcher(self, settings: PoolSettings) -> Launcher:
        launcher = self._launcher_class()(settings, self._replicas_per_machine)
        launcher.check_room(settings.num_workers)
        return launcher

    def _apply(
        self, call: Callable[[RunnerT, Serialized], bytes | None], fn: Any, *parameters: str
    ) -> list[Any]:
        """Has `call` run the user's `fn(*parameters)`, and returns the results that there are."""
        code = self._launcher_class().serialized.of(function_of(*parameters)("fn", fn), "fn")
        results = self._session.change(lambda runner: call(runner, code))
        return [load_on_cpu(result) for result in results if result is not None]
