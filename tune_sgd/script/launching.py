"""Working out one rank's `Launch`: its command, its variables and the files that those name."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import yaml

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.script import command
from tune_sgd.script.main import Launch
from tune_sgd.script.messages import TRIAL_VARIABLE
from tune_sgd.script.mirror import Mirror
from tune_sgd.script.settings import ScriptSettings
from tune_sgd.settings.spec import RunSpec
from tune_sgd.utils.files import COMMAND_FILE
from tune_sgd.utils.metrics import plain
from tune_sgd.utils.seeding import derive_seed

_JSON_FILE = ".tune_sgd_config.json"
_WANDB_FILE = ".tune_sgd_config.yaml"
_WANDB_VARIABLE = "WANDB_SWEEP_PARAM_PATH"


def launch_for(
    spec: RunSpec[ScriptSettings], comm: Communicator, address: str, port: int
) -> Launch:
    """`address` and `port` are those of the store for the script's own process group."""
    settings = spec.settings
    folder = Path(spec.trial.folder).resolve()
    config = plain(spec.load_config())
    own, words = command.split_variables(_words(spec, config))
    variables = _as_under_torchrun(spec, comm) | {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
    mirror = Mirror(Path(str(settings.working_folder)), folder, tuple(settings.shared))
    variables |= {TRIAL_VARIABLE: "1", "PYTHONUNBUFFERED": "1", "PWD": str(mirror.inside)}
    variables |= {_WANDB_VARIABLE: str(folder / _WANDB_FILE)}
    if (arguments := command.python_arguments(words)) is None:
        # Only a fork can be told later whether the script uses the store.
        variables["TORCHELASTIC_USE_AGENT_STORE"] = str(comm.size > 1)
    elif Path(arguments[0]).is_relative_to(mirror.working):
        # So that paths from its `__file__` lead into the mirror.
        words = [sys.executable, os.path.relpath(arguments[0], mirror.working), *arguments[1:]]
    return Launch(
        words,
        _wandb_defaults() | dict(os.environ) | variables | own,
        config,
        mirror,
        settings.metrics,
        list(spec.trial.metrics),
        comm.rank,
        derive_seed(spec.seed, comm.rank),
        port,
        spec.trial.run_id(comm.rank),
    )


def write_files(launch: Launch) -> None:
    """The config, as `${args_json_file}` and as wandb reads it under its own agent."""
    folder = launch.mirror.trial_folder
    config = json.loads(json.dumps(launch.config, default=str))
    (folder / _JSON_FILE).write_text(json.dumps(config))
    values = {key: {"value": value} for key, value in config.items()}
    (folder / _WANDB_FILE).write_text(yaml.safe_dump(values))


def write_command(spec: RunSpec[ScriptSettings], workers: int, uses_wandb: bool) -> None:
    """Stores the command that repeats this trial in a shell, in the working folder."""
    folder = Path(spec.trial.folder).resolve()
    variables, words = command.split_variables(_words(spec, plain(spec.load_config())))
    variables |= {_WANDB_VARIABLE: str(folder / _WANDB_FILE)} if uses_wandb else {}
    arguments = command.python_arguments(words)
    if workers > 1:
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={workers}"]
        arguments = [*torchrun, *(arguments or ["--no-python", *words])]
    words = words if arguments is None else [sys.executable, *arguments]
    assignments = [f"{name}={value}" for name, value in variables.items()]
    line = shlex.join([*["env"] * bool(assignments), *assignments, *words])
    (folder / COMMAND_FILE).write_text(line, encoding="utf-8")


def _words(spec: RunSpec[ScriptSettings], config: dict[str, Any]) -> list[str]:
    settings = spec.settings
    folder = Path(spec.trial.folder).resolve()
    words = settings.command or command.DEFAULT
    return command.expanded(
        words, str(settings.program), config, str(folder), str(folder / _JSON_FILE)
    )


def _as_under_torchrun(spec: RunSpec[ScriptSettings], comm: Communicator) -> dict[str, str]:
    """An actor has some of them already. A replica in the calling process has none."""
    local_size = os.environ["LOCAL_WORLD_SIZE"] if comm.size > 1 else "1"
    host = os.environ["NODE_RANK"] if comm.size > 1 else "0"
    return {
        **dict.fromkeys(["RANK", "ROLE_RANK"], str(comm.rank)),
        **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], str(comm.size)),
        **dict.fromkeys(["NODE_RANK", "GROUP_RANK"], host),
        "LOCAL_RANK": os.environ["LOCAL_RANK"] if comm.size > 1 else "0",
        "LOCAL_WORLD_SIZE": local_size,
        "GROUP_WORLD_SIZE": str(len(set(comm.gather(host)))),
        "TORCHELASTIC_RUN_ID": spec.trial.id or "trial",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }


def _wandb_defaults() -> dict[str, str]:
    """Without an account, wandb would ask for one."""
    netrc = Path(os.getenv("NETRC") or Path.home() / ".netrc")
    has_account = "WANDB_API_KEY" in os.environ or (
        netrc.is_file() and b"wandb" in netrc.read_bytes()
    )
    return {} if has_account else {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
