"""Reading settings from keywords or from a trial's config, and merging several such sources."""

import dataclasses
import difflib
from collections.abc import Collection, Mapping
from typing import Any, Self, TypeVar

from tune_sgd.errors import SettingsError
from tune_sgd.settings.checks import check_dict, check_virtual_workers, plain_scalar
from tune_sgd.settings.declaration import declarations
from tune_sgd.settings.groups import PoolSettings, TrialSettings
from tune_sgd.settings.spec import RunSpec
from tune_sgd.utils.serialization import Serialized

#: In a trial's config, the key under which a setting can never be taken for a hyperparameter.
NAMESPACE = "tune_sgd"
_S = TypeVar("_S")

_NOT_WITH_FSDP = {
    "virtual_workers": "its replicas would run the model unequally often",
    "max_workers": "each change of size would move every shard",
    "grad_shard_bytes": "it exchanges a block at a time, as fsdp_wrap sets them",
}


@dataclasses.dataclass(frozen=True)
class SettingsSource:
    """The checked settings from one place: a call's keywords, or a trial's config."""

    #: The dataclass that declares the settings.
    group: type[Any]
    values: Mapping[str, Any]

    @classmethod
    def from_keywords(cls, group: type[Any], keywords: Mapping[str, Any]) -> Self:
        declared = declarations(group)
        for name in keywords.keys() - declared.keys():
            if name == "virtual_workers":
                raise SettingsError(
                    "virtual_workers is not a setting here. It needs creator functions: use "
                    "PyTorchTrainer or PyTorchTrainer.as_trainable."
                )
            guess = _closest(name, declared, cutoff=0.6)
            raise SettingsError(
                f"{name}={keywords[name]!r} is not a setting here. "
                + (f"Did you mean {guess}? " if guess else "")
                + group.keyword_hint
                + f"A hyperparameter goes inside config={{{name!r}: ...}}."
            )
        values = {name: declared[name].checked(name, value) for name, value in keywords.items()}
        _fold_aliases(group, values)
        if values.get("use_fp16"):
            _fold_alias(values, "use_fp16", "precision", "fp16")
        inner = (values.get("config") or {}).get("batch_size")
        if "batch_size" in declared and values.get("batch_size") is None and inner is not None:
            values["batch_size"] = declared["batch_size"].checked("batch_size", inner)
        return cls(group, values)

    @classmethod
    def from_trial_config(cls, group: type[Any], config: Mapping[str, Any]) -> Self:
        """Sorts a trial's config into settings and hyperparameters."""
        names = flat_names(group)
        keywords = {key: value for key, value in config.items() if key in names}
        flat = {k: plain_scalar(v) for k, v in config.items() if k not in (*names, NAMESPACE)}
        namespaced = check_dict(NAMESPACE, config.get(NAMESPACE) or {})
        _fold_aliases(group, keywords, only="config")
        inner = declarations(group)["config"].checked("config", keywords.get("config")) or {}
        _refuse_conflict(keywords, namespaced, NAMESPACE)
        _refuse_conflict(flat, inner, "config")
        if keywords.get("batch_size") is not None:
            _refuse_conflict({"batch_size": keywords["batch_size"]}, inner, "config")
        return cls.from_keywords(group, {**keywords, **namespaced, "config": inner | flat})

    def serialize(self, kind: type[Serialized] = Serialized) -> Self:
        """A copy with the user's objects pickled. Creators share a pickle, to share captures."""
        values = dict(self.values)
        code = {}
        for name, declared in declarations(self.group).items():
            value = values.get(name)
            if value is None or isinstance(value, Serialized):
                continue
            if name in ("config", "initialization_hook"):
                values[name] = kind.of(value, name)
            elif declared.apart_with and values.get(declared.apart_with) is not None:
                values[name] = kind.of({name: value}, "the settings")
            elif declared.code:
                code[name] = value
        if code:
            values.update(dict.fromkeys(code, kind.of(code, "the settings")))
        return type(self)(self.group, values)


def flat_names(group: type[Any]) -> list[str]:
    """The settings that a trial's config may hold at its top level."""
    return [n for n, each in declarations(group).items() if each.flat and group.has_flat_names]


def shadowed_settings(group: type[Any], config: Mapping[str, Any]) -> list[str]:
    """Top-level keys that name a setting which, unlike its neighbours, cannot stand there."""
    flat = flat_names(group)
    return [name for name in declarations(group) if flat and name in config and name not in flat]


def misspelt_settings(group: type[Any], config: Mapping[str, Any]) -> dict[str, str]:
    """The hyperparameters of a trial's config that look like a setting, with that setting."""
    names = flat_names(group)
    guesses = {key: _closest(key, names, cutoff=0.85) for key in config if key not in names}
    return {key: guess for key, guess in guesses.items() if guess}


def resolve_resources(*sources: SettingsSource) -> tuple[PoolSettings, TrialSettings]:
    """The settings that decide what to reserve. Later sources win. Nothing is pickled."""
    values = _merge(sources)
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
    trial = _pick(TrialSettings, values)
    _check_elasticity(pool.num_workers, trial.max_workers, values)
    for name, reason in _NOT_WITH_FSDP.items():
        if name in values and values.get("strategy") == "fsdp":
            raise SettingsError(
                f"strategy='fsdp' cannot be used with {name}: {reason}. Leave one of them out."
            )
    return dataclasses.replace(pool, use_gpu=bool(gpus)), trial


def _check_elasticity(workers: int, most: int | None, values: Mapping[str, Any]) -> None:
    virtual = values.get("virtual_workers")
    grows = most is not None and most > max(workers, 1)
    check_virtual_workers(virtual, workers)
    if most is not None:
        check_virtual_workers(virtual, most, "max_workers")
        if most < workers:
            raise SettingsError(f"max_workers={most} is below num_workers={workers}. Raise it.")
    if grows and not workers:
        raise SettingsError(
            f"max_workers={most} needs num_workers=1 or more: with 0, the coordinator is the one "
            "replica."
        )
    if (virtual or grows) and values.get("shard_data") is False:
        raise SettingsError(
            f"{'virtual_workers' if virtual else 'max_workers'} cannot be used with "
            "shard_data=False, where the data itself depends on the number of replicas. Load the "
            "whole data on every rank, or leave one of the two out."
        )


def resolve(group: type[_S], *sources: SettingsSource, default_seed: int) -> RunSpec[_S]:
    """The settings of one run, as an instance of `group`. Later sources win."""
    declared = declarations(group)
    for name in declared:
        if declared[name].required and name not in _merge(sources):
            raise SettingsError(
                f"{name} is missing. Give a function {name}(config), as an argument or as a key "
                "of the trial's config."
            )
    pool, _ = resolve_resources(*sources)
    sources = tuple(source.serialize() for source in sources)
    values = _merge(sources)
    return RunSpec(
        settings=_pick(group, values),
        code={name: value for name, value in values.items() if declared[name].code},
        overridden=_overridden(sources),
        configs=tuple(each.values["config"] for each in sources if each.values.get("config")),
        initialization_hook=values.get("initialization_hook"),
        seed=values.get("seed", default_seed),
        pool=pool,
    )


def _merge(sources: tuple[SettingsSource, ...]) -> dict[str, Any]:
    # A later None resets a setting, so that "no clipping" can be one choice of a search.
    values: dict[str, Any] = {}
    for source in sources:
        if source.values.get("use_fp16") is False and values.get("precision") == "fp16":
            del values["precision"]
        values.update(source.values)
    return {name: value for name, value in values.items() if value is not None}


def _overridden(sources: tuple[SettingsSource, ...]) -> dict[str, list[Serialized]]:
    """For each pickled setting, what the earlier sources gave for it."""
    given: dict[str, list[Serialized]] = {}
    for source in sources:
        for name, value in source.values.items():
            given[name] = [*given.get(name, ()), value] if isinstance(value, Serialized) else []
    return {name: values[:-1] for name, values in given.items() if name != "config"}


def _pick(group: type[_S], values: Mapping[str, Any]) -> _S:
    """An instance of `group` with its own settings among `values`, except the pickled ones."""
    own = {name: values[name] for name in declarations(group) if name in values}
    return group(**{name: v for name, v in own.items() if not isinstance(v, Serialized)})


def _closest(name: Any, names: Collection[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(str(name), names, n=1, cutoff=cutoff)), None)


def _fold_aliases(group: type[Any], values: dict[str, Any], only: str | None = None) -> None:
    for alias, declared in declarations(group).items():
        if declared.alias_of and only in (None, declared.alias_of):
            _fold_alias(values, alias, declared.alias_of, values.get(alias))


def _fold_alias(values: dict[str, Any], alias: str, name: str, meant: Any) -> None:
    """Replaces the setting `alias` by `name=meant`."""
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
