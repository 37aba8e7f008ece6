"""One run in wandb or MLflow for each trial, however often the trial starts.

The user's code begins a run at each start. So the first one after `continue_run` is turned into
the run of that name, which is made only if it does not exist yet.
"""

import functools
from collections.abc import Callable
from typing import Any

from tune_sgd.utils.wrapping import when_imported, wrap

#: MLflow chooses a run's id itself, so ours is a tag.
_TAG = "tune_sgd_run"
_NESTED = "mlflow.parentRunId"
#: By tracker, the name for the next run that it begins.
_next: dict[str, str] = {}
#: By MLflow's id of each of our runs, the parameters that it has. None of them may change.
_parameters: dict[str, set[str]] = {}


def continue_run(name: str) -> None:
    """With an empty name, the next runs are left as they are."""
    _next.update(wandb=name, mlflow=name)
    if name:
        _watch()


@functools.cache
def _watch() -> None:
    when_imported("wandb", lambda wandb: wrap(wandb, "init", _init))
    when_imported("mlflow.tracking.client", _patch_mlflow)


def _init(init: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if (name := _next.pop("wandb", "")) and not options.get("id"):
        options |= {"id": name, "resume": "allow", "allow_val_change": True}
    return init(*args, **options)


def _patch_mlflow(module: Any) -> None:
    kind = module.MlflowClient
    for around in (_create_run, _log_param, _log_batch):
        name = around.__name__.lstrip("_")
        setattr(kind, name, _as_method(around, getattr(kind, name)))


def _as_method(around: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs))


def _create_run(
    create: Callable[..., Any],
    client: Any,
    experiment_id: str,
    start_time: int | None = None,
    tags: dict[str, Any] | None = None,
    run_name: str | None = None,
) -> Any:
    if _NESTED in (tags or {}) or not (name := _next.pop("mlflow", "")):
        return create(client, experiment_id, start_time, tags, run_name)
    if found := client.search_runs([experiment_id], f"tags.{_TAG} = '{name}'"):
        client.update_run(found[0].info.run_id, status="RUNNING")
        run = client.get_run(found[0].info.run_id)
    else:
        run = create(client, experiment_id, start_time, {**(tags or {}), _TAG: name}, run_name)
    _parameters[run.info.run_id] = set(run.data.params)
    return run


def _log_param(
    log: Callable[..., Any], client: Any, run_id: str, key: str, value: Any, *args: Any, **more: Any
) -> Any:
    return log(client, run_id, key, value, *args, **more) if _is_new(run_id, key) else value


def _log_batch(
    log: Callable[..., Any],
    client: Any,
    run_id: str,
    metrics: Any = (),
    params: Any = (),
    *args: Any,
    **more: Any,
) -> Any:
    new = [each for each in params if _is_new(run_id, each.key)]
    return log(client, run_id, metrics, new, *args, **more)


def _is_new(run_id: str, key: str) -> bool:
    """MLflow raises if a parameter changes, as under PBT. The run keeps the first value."""
    known = _parameters.get(run_id, set())
    is_new = key not in known
    known.add(key)
    return is_new
