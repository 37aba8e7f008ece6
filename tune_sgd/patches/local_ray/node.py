"""`LocalNode`: Ray's head node, changed through its private names to be closed and quick.

Ray's public settings give loopback only if they are made before `import ray`, and none of them
stops the requests to cloud metadata addresses.
"""

import atexit
import contextlib
import functools
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import node, ray_constants, services, utils, worker
from ray._raylet import (  # type: ignore[attr-defined]
    DASHBOARD_AGENT_LISTEN_PORT_NAME,
    METRICS_AGENT_PORT_NAME,
    METRICS_EXPORT_PORT_NAME,
    persist_port,
)

from tune_sgd.patches.changes import replace, warning_if_changed
from tune_sgd.patches.local_ray import fork_server, shim

_LINUX = sys.platform == "linux"
#: Despite its name, "0" makes Ray listen on loopback on Linux too.
_CLUSTER_VARIABLE = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_UV_VARIABLE = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
_AGENTS_PORTS = (
    DASHBOARD_AGENT_LISTEN_PORT_NAME,
    METRICS_AGENT_PORT_NAME,
    METRICS_EXPORT_PORT_NAME,
)
_USUAL_START_S = 5.0
_SERVERS_END_S = 5.0
#: How long Ray allows for a worker's output to reach the driver.
_LOG_DELAY_S = 0.5


@contextlib.contextmanager
def starting_locally(ray_options: Mapping[str, Any]) -> Iterator[None]:
    """Inside, a `ray.init(**ray_options)` that finds no cluster to join starts a `LocalNode`."""
    if _has_cluster_to_join(ray_options):
        yield
        return
    # An override of a method that Ray has renamed would never be called.
    for method in vars(LocalNode):
        if method.startswith(("start_", "kill_")):
            getattr(node.Node, method)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(node, "Node", LocalNode))
        if not ray_constants.env_bool(_CLUSTER_VARIABLE, False):
            stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        # Under `uv run`, Ray would copy the working folder and have uv install into the copy.
        if not ray_constants.env_bool(_UV_VARIABLE, False):
            stack.enter_context(mock.patch.object(ray_constants, _UV_VARIABLE, False))
        if _LINUX:
            builder = "_build_python_executable_command_memory_profileable"
            has_dashboard = bool(ray_options.get("include_dashboard"))
            build = functools.partial(_agent_command, getattr(services, builder), has_dashboard)
            stack.enter_context(mock.patch.object(services, builder, build))
        yield


def _has_cluster_to_join(ray_options: Mapping[str, Any]) -> bool:
    """In Ray's order: the argument, the variable, and the last `ray start` on this machine."""
    address = ray_options.get("address")
    if address in (None, "auto"):
        address = os.getenv("RAY_ADDRESS") or address
    address = address or services.find_bootstrap_address(ray_options.get("_temp_dir"))
    return address not in (None, "local")


def _agent_command(
    rays_command: Any, has_dashboard: bool, agent: str, *args: Any, **kwargs: Any
) -> list[str]:
    """Through the shim, since by itself an agent outlives a killed Ray by a minute."""
    command = [sys.executable, "-S", shim.__file__]
    if agent == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT and not has_dashboard:
        # It would take a second of CPU to start and serve nobody, but the raylet insists on one.
        return [*command, shim.IDLE]
    return [*command, shim.RUN, *rays_command(agent, *args, **kwargs)]


class LocalNode(node.Node):
    """A head node that sends no request, forks its workers, and ends at once."""

    _ray_params: Any
    _config: dict[str, Any]

    def __init__(self, ray_params: Any, *args: Any, **kwargs: Any) -> None:
        self._is_exiting = False
        self._fork_server: subprocess.Popen[bytes] | None = None
        try:
            super().__init__(ray_params, *args, **kwargs)
        except BaseException:
            # As after Ctrl-C in a notebook, where nothing else would end what has started.
            if self._fork_server is not None or getattr(self, "all_processes", None):
                self.kill_all_processes(check_alive=False)
            raise
        atexit.unregister(_shut_down_at_exit)
        atexit.register(_shut_down_at_exit)

    def start_head_processes(self) -> None:
        with warning_if_changed("workers start slowly, and Ray counts CPUs that are not yours"):
            self._adapt_parameters()
        super().start_head_processes()

    def _adapt_parameters(self) -> None:
        params = self._ray_params
        params.update_if_absent(num_cpus=_usable_cpus())
        # On a machine that has TPUs, Ray asks Google's metadata server about them.
        params.resources = {"TPU": 0, **params.resources}
        # The autoscaler's monitor has nothing to scale, and each process costs start-up time.
        replace(params, no_monitor=True, env_vars=_closed_environment())
        self._config.setdefault("prestart_worker_first_driver", False)
        if _LINUX:
            params.setup_worker_path = self._start_fork_server(params.setup_worker_path)

    def start_ray_processes(self) -> None:
        super().start_ray_processes()
        # Ray waits for the node next, and reports a failure, but it looks only once a second.
        deadline = time.monotonic() + _USUAL_START_S
        while time.monotonic() < deadline and not self.get_gcs_client().get_all_node_info():
            time.sleep(0.02)

    def start_api_server(self, *, include_dashboard: bool | None, **kwargs: Any) -> None:
        """That process asks cloud metadata addresses, even when it serves no dashboard."""
        if include_dashboard:
            super().start_api_server(include_dashboard=True, **kwargs)
        elif _LINUX:
            # The raylet waits for the idle agent's ports. -1 says that it has none.
            for name in _AGENTS_PORTS:
                persist_port(self.get_session_dir_path(), self.node_id, name, -1)

    def kill_all_processes(
        self, check_alive: bool = True, allow_graceful: bool = False, wait: bool = False
    ) -> None:
        try:
            super().kill_all_processes(check_alive, allow_graceful and not self._is_exiting, wait)
        finally:
            if self._fork_server is not None:
                # It ends the workers that are left, which it could not do if it were killed.
                self._fork_server.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._fork_server.wait(_SERVERS_END_S)

    def _start_fork_server(self, rays_setup_script: str) -> str:
        """Starts it first, so that it imports while Ray starts. Returns the workers' script."""
        variables = self._ray_params.env_vars
        variables[shim.SETUP_SCRIPT] = rays_setup_script
        if os.getenv(shim.FORK) != "0":
            log = Path(self.get_logs_dir_path(), "tune_sgd_fork_server.log")
            self._fork_server, name = fork_server.start(os.environ | variables, log)
            variables[shim.SOCKET] = name
        return shim.__file__


def _usable_cpus() -> int:
    """Ray heeds a container's limit, but not the affinity by which Slurm gives out cores."""
    count = int(utils.get_num_cpus())
    return min(count, len(os.sched_getaffinity(0))) if _LINUX else count


def _closed_environment() -> dict[str, str]:
    """What keeps the workers on loopback, but for the variables that the user has set."""
    closed = {_CLUSTER_VARIABLE: "0"}
    if _LINUX and not ray_constants.ENABLE_RAY_CLUSTER:
        closed |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return {name: value for name, value in closed.items() if name not in os.environ}


def _shut_down_at_exit() -> None:
    """Ray's own handler always waits for late output, and then for each process to end."""
    running = worker._global_node
    if isinstance(running, LocalNode):
        logs = Path(running.get_logs_dir_path()).glob("worker-*")
        quiet_s = time.time() - max((log.stat().st_mtime for log in logs), default=0.0)
        time.sleep(min(max(0.0, _LOG_DELAY_S - quiet_s), _LOG_DELAY_S))
        running._is_exiting = True
        ray.shutdown()
