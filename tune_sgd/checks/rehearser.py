"""`Rehearser`: runs short versions of a trial on its own pool, and collects the ranks' notes."""

import contextlib
import dataclasses
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tune_sgd.errors import ReplicaLostError, ReplicaMemoryError, ReplicaStuckError, TuneSGDError
from tune_sgd.pool import transfer
from tune_sgd.pool.pool import Pool
from tune_sgd.pool.spool import Snapshot
from tune_sgd.runners.rehearsal.notes import Notes
from tune_sgd.settings.spec import RunSpec
from tune_sgd.utils.rehearsal import BATCHES, Rehearsal
from tune_sgd.utils.serialization import Serialized

#: Has a runner make an iteration.
Step = Callable[[Any], dict[str, Any]]


@dataclass
class Run:
    """One rehearsal."""

    #: By rank.
    ranks: list[Notes]
    #: The results of the iterations that it completed.
    results: list[dict[str, Any]]
    #: What ended it, unless that was the rehearsal's own limit.
    error: TuneSGDError | None
    #: From after its first iteration, if it went on to a second.
    snapshot: Snapshot | None

    @property
    def notes(self) -> Notes:
        return self.ranks[0]

    @property
    def jitter(self) -> float:
        """How far a control run moves the weights: about as far as this run's rounding does."""
        return 1e-3 if self.notes.is_coarse else 1e-6


class FailedError(Exception):
    """A rehearsal has raised, which may be due to its short epochs. The trial will tell."""

    def __init__(self, error: TuneSGDError) -> None:
        super().__init__(str(error).partition("\n")[0])
        self.error = error


class Rehearser:
    """Use it in a `with` block. `step` makes a runner's iteration, and `iterations` counts them."""

    def __init__(
        self, pool: Pool, spec: RunSpec[Any], step: Step, is_compared: bool, iterations: int
    ) -> None:
        self.spec = spec
        self.workers = max(1, pool.size)
        self._pool = pool
        self._step = step
        self._iterations = iterations
        scratch = f"{tempfile.gettempdir()}/tune_sgd-check-{uuid.uuid4().hex}"
        self._plan = Rehearsal(scratch, self.workers, is_compared)
        self._runs: dict[int, Run] = {}
        self._count = 0

    def __enter__(self) -> "Rehearser":
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if error is None:
            self._pool.form(grow=False)
            self._pool.call(lambda replica: replica.end_rehearsals())
            self._pool.call(lambda replica: replica.remove_scratch(self._plan.scratch))
        elif isinstance(error, ReplicaLostError | ReplicaStuckError):
            error.add_note("This was in the check's rehearsal. The setting check=False skips it.")

    @property
    def watches_config(self) -> bool:
        return self._plan.watches_config

    def plain(self, seed: int = 0) -> Run:
        """The trial as it is, under its own seed plus `seed`. All comparisons share these runs."""
        if seed not in self._runs:
            self._runs[seed] = self._run(seed, self._iterations) if seed else self._first_run()
        return _unless_failed(self._runs[seed])

    def control(self, seed: int, **plan: Any) -> Run:
        """As `plain`, but with these fields of its `Rehearsal`."""
        return _unless_failed(self._run(seed, self._iterations, plan=plan))

    def alone(self, seed: int, **plan: Any) -> Run:
        """The first iteration on one worker, which takes each batch at once."""
        settings = {"virtual_workers": None, "micro_batch_size": None, "strategy": "ddp"}
        with self._pool.first_rank_alone():
            return _unless_failed(self._run(seed, 1, plan=plan, settings=settings))

    def resumed(self, seed: int) -> Run:
        """The second iteration, from the checkpoint that `plain` saved after its first."""
        return _unless_failed(self._run(seed, 1, saved=self.plain(seed).snapshot))

    def another_trial(self, config: Mapping[str, Any]) -> Run:
        """With another seed, and with `config` laid over the trial's."""
        settings = {"batch_size": config["batch_size"]} if "batch_size" in config else {}
        return self._run(1, self._iterations, settings=settings, config=config)

    def mentions(self) -> set[str]:
        self._pool.form(grow=False)
        return self._pool.call(lambda replica: replica.stage.mentions(self.spec))[0]

    def _first_run(self) -> Run:
        """If the code fails, it tries again without what may have caused that."""
        run = self._run(0, self._iterations)
        while run.error is not None and not isinstance(run.error, ReplicaMemoryError):
            has_validated = any(role != "training" for role, _ in run.notes.batches)
            if has_validated and self._plan.cuts_validation:
                self._plan = dataclasses.replace(self._plan, cuts_validation=False)
            elif self._plan.watches_config:
                self._plan = dataclasses.replace(self._plan, watches_config=False)
            else:
                break
            run = self._run(0, self._iterations)
        return run

    def _run(
        self,
        seed: int,
        iterations: int,
        plan: Mapping[str, Any] = {},
        settings: Mapping[str, Any] = {},
        config: Mapping[str, Any] = {},
        saved: Snapshot | None = None,
    ) -> Run:
        pool = self._pool
        spec = self._spec_of(seed, {"draws": 2 * seed, **plan}, settings, config)
        run = Run([], [], None, None)
        pool.form(grow=False)
        with _noting_error(run):
            transfer.build(pool, spec, saved)
            for number in range(iterations):
                if number:
                    run.snapshot = transfer.snapshot(pool, spec)
                run.results += pool.call(lambda replica: self._step(replica.runner))[:1]
                pool.call(lambda replica: replica.stage.end_iteration())
                if run.results[-1].get("done") or run.results[-1]["diverged"]:
                    break
        if isinstance(run.error, ReplicaMemoryError):
            pool.expect_loss()
        pool.form(grow=False)
        run.ranks = [*filter(None, pool.call(lambda replica: replica.end_rehearsal()))]
        if run.ranks and run.notes.is_cut_off:
            run.error = None
        return run

    def _spec_of(
        self,
        seed: int,
        plan: Mapping[str, Any],
        settings: Mapping[str, Any],
        config: Mapping[str, Any],
    ) -> RunSpec[Any]:
        spec = self.spec
        self._count += 1
        own = spec.settings.for_rehearsal(BATCHES) | dict(settings)
        own = {name: value for name, value in own.items() if getattr(spec.settings, name, None)}
        # Each run has a folder of its own, as two trials would.
        trial = dataclasses.replace(spec.trial, folder=f"{self._plan.scratch}/check_{self._count}")
        return dataclasses.replace(
            spec,
            settings=dataclasses.replace(spec.settings, **own),
            configs=(*spec.configs, Serialized.of(dict(config), "config")),
            seed=spec.seed + seed,
            trial=trial,
            rehearsal=dataclasses.replace(self._plan, **plan),
        )


@contextlib.contextmanager
def _noting_error(run: Run) -> Iterator[None]:
    try:
        yield
    except (ReplicaLostError, ReplicaStuckError):
        raise
    except TuneSGDError as error:
        run.error = error


def _unless_failed(run: Run) -> Run:
    if run.error is not None:
        raise FailedError(run.error)
    return run
