"""Keeps Ray on this machine. Run `python local_ray.py COMMAND...`, or call `keep_ray_local()`.

Every `ray.init()` asks cloud metadata addresses what it is running on, even with usage statistics
off, unless $HOME has a cluster config. So Ray gets a scratch HOME with an empty one.
"""

import getpass
import os
import sys
import tempfile
from pathlib import Path


def keep_ray_local() -> None:
    """Call it before importing Ray."""
    home = Path(tempfile.gettempdir(), f"tune_sgd-home-{getpass.getuser()}")
    home.mkdir(mode=0o700, exist_ok=True)
    if home.stat().st_uid != os.getuid():
        raise PermissionError(f"{home} belongs to another user. Set TMPDIR to a folder of yours.")
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.setdefault("XDG_CONFIG_HOME", str(Path.home() / ".config"))
    os.environ.update(
        HOME=str(home),
        RAY_ADDRESS="local",
        RAY_USAGE_STATS_ENABLED="0",
        # Despite its name, this makes Ray listen on loopback on Linux too.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        GLOO_SOCKET_IFNAME="lo",
        MLFLOW_DISABLE_TELEMETRY="true",
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
    )


if __name__ == "__main__":
    keep_ray_local()
    os.execvp(sys.argv[1], sys.argv[1:])
