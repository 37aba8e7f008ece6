"""Reading settings from keywords or a trial's config, and laying one source over another."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from tune_sgd.errors import SettingsError
from tune_sgd.parcel import Parcel
from tune_sgd.settings.checks import CHECKS, Check, check_setting, plain_scalar
from tune_sgd.settings.groups import (
    ComposerSettings,
    DataSettings,
    Plan,
    PoolSettings,
    Settings,
    StepSettings,
    TrialSettings,
)

#: In a trial's config, the key under which a setting can never be taken for a hyperparameter.
NAMESPACE = "tune_sgd"

_CODE = (
    "model_creator",
    "data_creator",
    "optimizer_creator",
    "loss_creator",
    "scheduler_creator",
    "training_operator_cls",
    "dataloader_config",
    "trainer_init_per_worker",
)
_Group = TypeVar("_Group")


@dataclass(frozen=True)
class Layer:
    """The checked settings from one source. Those that may hold users' objects become parcels."""

    values: Mapping[str, Any]

    @classmethod
    def from_keywords(
        cls, keywords: Mapping[str, Any], checks: Mapping[str, Check] = CHECKS
    ) -> Layer:
        for name in keywords.keys() - checks.keys():
            guess = _closest(name, checks, cutoff=0.6)
            raise SettingsError(
                f"{name}={keywords[name]!r} is not a setting here. "
                + (f"Did you mean {guess}? " if guess else "")
                + f"A hyperparameter goes inside config={{{name!r}: ...}}."
            )
        values = {name: check_setting(name, value, checks) for name, value in keywords.items()}
        _fold_alias(values, "num_replicas", "num_workers", values.get("num_replicas"))
        if values.get("use_fp16"):
            _fold_alias(values, "use_fp16", "precision", "fp16")
        _fold_alias(values, "trainer_init_config", "config", values.get("trainer_init_config"))
        inner_batch_size = (values.get("config") or {}).get("batch_size")
        if (
            "batch_size" in checks
            and values.get("batch_size") is None
            and inner_batch_size is not None
        ):
            values["batch_size"] = check_setting("batch_size", inner_batch_size)
        return cls(values)

    @classmethod
    def from_trial_config(
        cls, config: Mapping[str, Any], checks: Mapping[str, Check] = CHECKS
    ) -> Layer:
        """Sorts a trial's config into settings and hyperparameters."""
        keywords = {key: value for key, value in config.items() if key in checks}
        flat = {
            key: plain_scalar(value)
            for key, value in config.items()
            if key not in checks and key != NAMESPACE
        }
        namespaced = CHECKS["config"](NAMESPACE, config.get(NAMESPACE) or {})
        _fold_alias(keywords, "trainer_init_config", "config", keywords.get("trainer_init_config"))
        inner = check_setting("config", keywords.get("config")) or {}
        _refuse_conflict(keywords, namespaced, NAMESPACE)
        _refuse_conflict(flat, inner, "config")
        if keywords.get("batch_size") is not None:
            _refuse_conflict({"batch_size": keywords["batch_size"]}, inner, "config")
        return cls.from_keywords({**keywords, **namespaced, "config": inner | flat}, checks)

    def sealed(self, kind: type[Parcel] = Parcel) -> Layer:
        """This layer with the user's objects pickled, the creators all in one parcel."""
        values = dict(self.values)
        code = {name: values[name] for name in _CODE if _needs_sealing(values.get(name))}
        if values.get("data_keys") is not None and "data_creator" in code:
            # Apart, so that a replica which keeps its data need not unpickle what this captures.
            values["data_creator"] = kind.of(
                {"data_creator": code.pop("data_creator")}, "the settings"
            )
        if code:
            values.update(dict.fromkeys(code, kind.of(code, "the settings")))
        for name in ("config", "initialization_hook"):
            if _needs_sealing(values.get(name)):
                values[name] = kind.of(values[name], name)
        return Layer(values)


def misspelt_settings(
    config: Mapping[str, Any], checks: Mapping[str, Check] = CHECKS
) -> dict[str, str]:
    """The hyperparameters of a trial's config that look like a setting, with that setting."""
    guesses = {key: _closest(key, checks, cutoff=0.85) for key in config if key not in checks}
    return {key: guess for key, guess in guesses.items() if guess}


def resolve_resources(*layers: Layer) -> tuple[PoolSettings, TrialSettings]:
    """The settings that decide what to reserve. Later layers win. Nothing is pickled."""
    values = _merge(layers)
    pool = _pick(PoolSettings, values)
    gpus = pool.resources.get("GPU", 0)
    if "GPU" in pool.resources_per_worker and values.get("use_gpu", bool(gpus)) != bool(gpus):
        raise SettingsError(
            f"use_gpu={pool.use_gpu} contradicts resources_per_worker="
            f"{pool.resources_per_worker}. Leave one of them out."
        )
    if gpus > 1:
        raise SettingsError(
            f"resources_per_worker={pool.resources_per_worker} gives a replica more than one "
            "GPU, but it trains on one. Raise num_workers instead."
        )
    if not pool.resources:
        raise SettingsError(
            f"resources_per_worker={pool.resources_per_worker} reserves nothing, so Ray cannot "
            "place a replica. Ask for a fraction of a CPU, such as {'CPU': 0.1}."
        )
    if pool.backend == "nccl" and gpus != 1:
        raise SettingsError(
            "backend='nccl' needs a whole GPU for each replica. Set use_gpu=True with no GPU "
            "fraction in resources_per_worker, or use backend='auto'."
        )
    if pool.backend == "shm" and gpus:
        raise SettingsError("backend='shm' is for CPU replicas. With GPUs, use backend='auto'.")
    if pool.min_workers is not None and pool.min_workers > max(pool.num_workers, 1):
        raise SettingsError(
            f"min_workers={pool.min_workers} is above num_workers={pool.num_workers}. Lower it."
        )
    return dataclasses.replace(pool, use_gpu=bool(gpus)), _pick(TrialSettings, values)


def resolve(
    *layers: Layer, default_seed: int, required: Collection[str] = ("model_creator", "data_creator")
) -> Settings:
    """The settings of one run. Later layers win."""
    for name in required:
        if name not in _merge(layers):
            raise SettingsError(
                f"{name} is missing. Give a function {name}(config), as an argument or as a key "
                "of the trial's config."
            )
    pool, trial = resolve_resources(*layers)
    layers = tuple(layer.sealed() for layer in layers)
    values = _merge(layers)
    plan = Plan(
        code={name: values[name] for name in _CODE if name in values},
        configs=tuple(layer.values["config"] for layer in layers if layer.values.get("config")),
        seed=values.get("seed", default_seed),
        data=_pick(DataSettings, values),
        step=_pick(StepSettings, values),
        composer=_pick(ComposerSettings, values),
    )
    return Settings(plan=plan, pool=pool, trial=trial, hook=values.get("initialization_hook"))


def _merge(layers: tuple[Layer, ...]) -> dict[str, Any]:
    # A later None resets a setting, so that "no clipping" can be one choice of a search.
    values: dict[str, Any] = {}
    for layer in layers:
        if layer.values.get("use_fp16") is False and values.get("precision") == "fp16":
            del values["precision"]
        values.update(layer.values)
    return {name: value for name, value in values.items() if value is not None}


def _pick(group: type[_Group], values: Mapping[str, Any]) -> _Group:
    names = {field.name for field in dataclasses.fields(group)}  # type: ignore[arg-type]
    return group(**{name: value for name, value in values.items() if name in names})


def _needs_sealing(value: Any) -> bool:
    return value is not None and not isinstance(value, Parcel)


def _closest(name: Any, names: Collection[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(str(name), names, n=1, cutoff=cutoff)), None)


def _fold_alias(values: dict[str, Any], alias: str, name: str, meant: Any) -> None:
    given = values.pop(alias, None)
    if meant is not None:
        if values.get(name) not in (None, meant):
            raise SettingsError(
                f"{alias}={given!r} contradicts {name}={values[name]!r}. Give only {name}."
            )
        values[name] = meant


def _refuse_conflict(outer: Mapping[str, Any], inner: Mapping[str, Any], where: str) -> None:
    for key in outer.keys() & inner.keys():
        if outer[key] is not inner[key] and (plain_scalar(outer[key]) == inner[key]) is not True:
            raise SettingsError(
                f"The trial's config has {key}={outer[key]!r}, and {key}={inner[key]!r} under "
                f"{where!r}. Keep one of them."
            )
