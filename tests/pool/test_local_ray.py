"""The Ray that `init` starts. Recorders stand in for whatever would send a request."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import types
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import threadpoolctl
import torch
from ray._private import node, ray_constants, services, worker
from ray._private.accelerators import tpu
from ray._private.runtime_env import uv_runtime_env_hook

import tune_sgd
from tests import toys
from tests.conftest import ROOT, is_alive, wait_until
from tests.trial import sweeps
from tune_sgd import PyTorchTrainer, SettingsError
from tune_sgd.patches.local_ray import fork_server, shim
from tune_sgd.patches.local_ray.node import LocalNode, starting_locally

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def as_by_default():
    """Ray's defaults on a machine with TPUs. Yields what it would have sent or opened."""
    recorded = []

    def recorder(name, result):
        return lambda *args, **kwargs: recorded.append(name) or result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(services, "start_api_server", recorder("cloud metadata", (None, None)))
        patch.setattr(tpu, "_get_tpu_metadata", recorder("TPU metadata", None))
        patch.setattr(tpu.TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4)
        patch.setattr(services, "node_ip_address_from_perspective", recorder("open", "127.0.0.1"))
        patch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
        yield recorded


def test_the_recorders_catch_a_bare_ray(no_ray):
    with as_by_default() as recorded:
        ray.init(num_cpus=0, include_dashboard=False)
    ray.shutdown()
    assert set(recorded) == {"cloud metadata", "TPU metadata", "open"}


def test_a_dashboard_that_is_asked_for_is_started(no_ray):
    def names():
        return {process.name() for process in psutil.Process().children(recursive=True)}

    with as_by_default() as recorded, tune_sgd.init(include_dashboard=True):
        assert wait_until(lambda: any(name.startswith("ray::Dashboard") for name in names()))
    assert recorded == ["cloud metadata"]


def test_under_uv_run_nothing_is_copied_or_installed(monkeypatch):
    monkeypatch.setattr(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)
    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run"])
    monkeypatch.setattr(uv_runtime_env_hook, "hook", lambda _: {"py_executable": "uv run"})
    assert worker._maybe_modify_runtime_env({}, True) == {"py_executable": "uv run"}
    with starting_locally({}):
        assert worker._maybe_modify_runtime_env({}, True) == {}


@pytest.mark.parametrize("front", ["sweep", "trainer"])
def test_each_front_starts_ray_through_init(no_ray, monkeypatch, tmp_path, front):
    def record_node():
        raise LookupError(node.Node.__name__)

    monkeypatch.setattr(ray, "init", record_node)
    call = {"path": tmp_path, "metric": "val_loss", "max_iterations": 1}
    starts = {
        "sweep": lambda: tune_sgd.sweep(sweeps.trainable(), **call),
        "trainer": lambda: PyTorchTrainer(**toys.REGRESSION, num_workers=1),
    }
    with pytest.raises(LookupError, match="LocalNode"):
        starts[front]()


def test_nothing_else_starts_ray():
    files = (ROOT / "tune_sgd").rglob("*.py")
    assert [file.name for file in files if " ray.init(" in file.read_text()] == ["start_ray.py"]


@pytest.mark.parametrize(
    ("address", "variable", "last_started", "joins"),
    [
        (None, "", None, False),
        ("local", "head:1", "head:1", False),
        (None, "local", "head:1", False),
        ("auto", "", None, True),
        ("head:1", "local", None, True),
        (None, "ray://head:1", None, True),
        (None, "", "head:1", True),
    ],
)
def test_a_cluster_is_joined_as_ray_joins_it(
    monkeypatch, tmp_path, address, variable, last_started, joins
):
    monkeypatch.setenv("RAY_ADDRESS", variable)
    if last_started:
        (tmp_path / "ray_current_cluster").write_text(last_started)
    with starting_locally({"address": address, "_temp_dir": str(tmp_path)}):
        assert (node.Node is not LocalNode) == joins
    assert node.Node is not LocalNode


def test_a_changed_ray_is_started_with_a_warning(no_ray, monkeypatch):
    calls = []
    monkeypatch.setattr(ray, "__version__", "3.0.0")
    monkeypatch.delattr(node.Node, "start_api_server")
    monkeypatch.setattr(ray, "init", lambda **options: calls.append(options))
    context = types.SimpleNamespace(get_node_id=str, get_job_id=str)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: context)
    with pytest.warns(UserWarning, match="differs from what tune_sgd expects.*cloud metadata"):
        tune_sgd.init(num_cpus=1)
    assert calls == [{"num_cpus": 1}]


def test_ctrl_c_during_the_start_leaves_no_process(no_ray, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    before = set(psutil.Process().children())
    monkeypatch.setattr(node.Node, "start_raylet", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tune_sgd.init()
    assert set(psutil.Process().children()) <= before


def test_ray_outlives_the_thread_that_started_it(no_ray):
    (thread := threading.Thread(target=tune_sgd.init)).start()
    thread.join()
    try:
        assert wait_until(lambda: not Path(f"/proc/self/task/{thread.native_id}").exists())
        # Checked first, since a call to a dead Ray would end this process.
        assert not wait_until(lambda: not services.remaining_processes_alive(), 0.5)
        assert in_actors(is_forked) == [True]
    finally:
        ray.shutdown()


class Probe:
    def run(self, function):
        return function()


def in_actors(function, count=1, **options):
    actors = [ray.remote(Probe).options(**{"num_cpus": 0} | options).remote() for _ in range(count)]
    return ray.get([actor.run.remote(function) for actor in actors], timeout=60)


def is_forked():
    return "fork_server" in " ".join(psutil.Process().parent().cmdline())


class TestOnOneCore:
    """As under Slurm, with two GPUs and no thread limit of the user's."""

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def recorded(cls, no_ray):
        cores = os.sched_getaffinity(0)
        with as_by_default() as recorded, pytest.MonkeyPatch.context() as patch:
            patch.setenv("CUDA_VISIBLE_DEVICES", "4,7")
            os.sched_setaffinity(0, {min(cores)})
            try:
                tune_sgd.init(num_gpus=2)
            finally:
                os.sched_setaffinity(0, cores)
        yield recorded
        ray.shutdown()

    def test_it_sends_no_request(self, recorded):
        assert recorded == []

    def test_it_counts_only_that_core(self):
        assert ray.cluster_resources()["CPU"] == 1

    def test_every_process_listens_on_loopback(self):
        actor = ray.remote(Probe).remote()
        assert ray.get(actor.run.remote(lambda: os.environ["NCCL_SOCKET_IFNAME"])) == "lo"
        addresses = [
            connection.laddr.ip.removeprefix("::ffff:")
            for process in [psutil.Process(), *psutil.Process().children(recursive=True)]
            if process.status() != psutil.STATUS_ZOMBIE
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert len(addresses) >= 5
        assert set(addresses) == {"127.0.0.1"}

    def test_each_fork_sees_its_own_gpu(self):
        seen = in_actors(lambda: (is_forked(), os.environ["CUDA_VISIBLE_DEVICES"]), 2, num_gpus=1)
        assert sorted(seen) == [(True, "4"), (True, "7")]

    def test_forks_draw_their_own_random_numbers(self):
        def draws():
            return np.random.rand(), torch.rand(1).item(), ray.NodeID.from_random().hex()

        first, second = in_actors(draws, 2)
        assert not set(first) & set(second)

    def test_a_fork_is_killed_first_when_memory_runs_out(self):
        assert in_actors(Path("/proc/self/oom_score_adj").read_text) == ["1000\n"]

    def test_the_same_call_again_does_nothing(self):
        before = ray.get_runtime_context().get_node_id()
        tune_sgd.init()
        tune_sgd.init(num_gpus=2)
        tune_sgd.init(num_gpus=3, ignore_reinit_error=True)
        assert ray.get_runtime_context().get_node_id() == before

    def test_options_that_cannot_take_effect_are_refused(self):
        with pytest.raises(SettingsError, match="already running, so num_cpus cannot take effect"):
            tune_sgd.init(num_cpus=4)


class TestWithoutThreadLimit:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def _started(cls, no_ray):
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("OMP_NUM_THREADS")
            tune_sgd.init(num_cpus=2)
        yield
        ray.shutdown()

    @pytest.mark.parametrize("cpus", [1, 2])
    def test_a_fork_has_a_thread_for_each_of_its_cpus(self, cpus):
        def threads():
            pools = threadpoolctl.threadpool_info()
            return is_forked(), {torch.get_num_threads(), *(pool["num_threads"] for pool in pools)}

        assert in_actors(threads, num_cpus=cpus) == [(True, {cpus})]

    def test_a_hook_runs_before_torch_is_imported(self):
        def hook():
            os.environ["HAD_TORCH"] = str("torch" in sys.modules)

        with PyTorchTrainer(**toys.REGRESSION, num_workers=1, initialization_hook=hook) as trainer:
            assert trainer.apply_all_workers(lambda: os.environ["HAD_TORCH"]) == ["False"]

    def test_workers_start_without_the_server(self):
        assert in_actors(is_forked) == [True]
        alive = [p for p in psutil.Process().children() if p.status() != psutil.STATUS_ZOMBIE]
        (server,) = [p for p in alive if "fork_server" in str(p.cmdline())]
        server.kill()
        assert in_actors(is_forked) == [False]


@pytest.mark.parametrize(
    ("context", "added"),
    [
        ({}, {}),
        ({"py_executable": sys.executable, "command_prefix": [], "container": {}}, {}),
        ({"env_vars": {"PL_DISABLE_FORK": "1", "OMP_NUM_THREADS": "1"}}, {"PL_DISABLE_FORK": "1"}),
        ({"env_vars": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}}, None),
        ({"py_executable": "uv run python"}, None),
        ({"command_prefix": ["cd", "copy", "&&"]}, None),
    ],
)
def test_only_a_plain_runtime_env_is_forked(context, added):
    assert shim.variables_for_fork(context) == added


ASKING_CUDA = """
import torch
from tune_sgd.patches.local_ray import fork_server

for name in ("is_available", "device_count", "_lazy_init"):
    setattr(torch.cuda, name, lambda *args, name=name: print(name))
fork_server._import_all()
print(fork_server.fork_hazard())
"""


def test_the_servers_imports_never_ask_cuda():
    assert subprocess.check_output([sys.executable, "-c", ASKING_CUDA], text=True) == "None\n"


def test_an_open_gpu_or_a_thread_rules_forking_out(monkeypatch, tmp_path):
    monkeypatch.setattr(fork_server, "_GPU_FILES", (str(tmp_path / "nvidia"),))
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    assert fork_server.fork_hazard() is None
    with (tmp_path / "nvidia-uvm").open("w"):
        assert "nvidia-uvm" in fork_server.fork_hazard()
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    assert "thread" in fork_server.fork_hazard()


DRIVER = """
import os, signal, subprocess, sys, time, ray, tune_sgd

# A shell's background job, which these tests may be, ignores Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
tune_sgd.init(num_cpus=2)

@ray.remote
class Worker:
    def begin(self, command):
        self.child = subprocess.Popen(command)

    def say(self, text):
        print(text)

forked = Worker.remote()
new = Worker.options(runtime_env={"env_vars": {"TUNE_SGD_FORK": "0"}}).remote()
ray.get([forked.begin.remote(["sleep", "100"]), new.begin.remote(["true"])])
print("ready", flush=True)
input()
ray.get(forked.say.remote("last words"))
"""


@pytest.mark.parametrize("ending", ["exit", "kill", "interrupts"])
def test_no_process_outlives_the_driver(ending):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", DRIVER], **pipes) as driver:
        assert "ready\n" in driver.stdout
        family = psutil.Process(driver.pid).children(recursive=True)
        assert {"sleep", "raylet", "ray::Worker"} <= {process.name() for process in family}
        if ending == "exit":
            assert "last words" in driver.communicate("\n")[0]
        elif ending == "kill":
            driver.kill()
        else:
            while driver.poll() is None:
                driver.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    driver.wait(0.05)

    def running():
        return [p for p in family if is_alive(p)]

    # Left to Ray, its agents stay for a minute.
    assert wait_until(lambda: not running(), 10), running()
