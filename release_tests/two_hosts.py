"""Starts two Ray nodes by the manual's commands, trains across them, and then cuts their link.

It needs root and iproute2. The nodes are network namespaces that can reach only each other.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
import psutil

HEAD, WORKER = "198.18.0.1", "198.18.0.2"
SPACES = {HEAD: f"tune-sgd-{os.getpid()}-a", WORKER: f"tune-sgd-{os.getpid()}-b"}
PAGE = Path(__file__).parent.parent / "docs" / "clusters.rst"


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def follow_the_manual(folder):
    """Runs each of its commands on its machine, which has a home and a Ray folder of its own."""
    homes = {"head": folder / "head", "other": folder / "other"}
    for home in homes.values():
        home.mkdir()
        shutil.copy(Path.home() / "ray_bootstrap_config.yaml", home)
    script = (
        f"import runpy, sys; sys.path[:0] = {sys.path!r}; runpy.run_path({__file__!r})['drive']()"
    )
    (homes["head"] / "my_sweep.py").write_text(script)
    token = ""
    for machine, command in re.findall(r"^ +(head|other)\$ +(.*)", PAGE.read_text(), re.MULTILINE):
        home = homes[machine]
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        variables = os.environ | {"HOME": str(home), "RAY_TMPDIR": str(home), "PATH": path}
        command = command.partition("#")[0].replace("HEAD_IP", HEAD).replace("TOKEN", token)
        inside = [
            "ip",
            "netns",
            "exec",
            SPACES[HEAD if machine == "head" else WORKER],
            "bash",
            "-c",
        ]
        output = subprocess.PIPE if "get-auth-token" in command else None
        ran = subprocess.run(
            [*inside, command],
            cwd=home,
            env=variables,
            stdout=output,
            text=True,
            check=True,
            timeout=400,
        )
        token = ran.stdout or token


def main():
    # As on real machines: nothing tells Ray or gloo which interface to use.
    for name in ("GLOO_SOCKET_IFNAME", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_ADDRESS"):
        del os.environ[name]
    made = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for name in SPACES.values():
                ip(f"netns add {name}")
                made.append(name)
            near, far = SPACES.values()
            ip(f"link add wire netns {near} type veth peer name wire netns {far}")
            for address, name in SPACES.items():
                ip(f"-n {name} address add {address}/30 dev wire")
                ip(f"-n {name} link set wire up")
                ip(f"-n {name} link set lo up")
                # Ray finds its own address by the default route. The other end forwards nothing.
                ip(f"-n {name} route add default via {WORKER if address == HEAD else HEAD}")
            follow_the_manual(Path(folder))
        finally:
            for name in made:
                # Only this script's processes are in its namespaces.
                for pid in subprocess.check_output(["ip", "netns", "pids", name]).split():
                    if psutil.pid_exists(int(pid)):
                        psutil.Process(int(pid)).kill()
                ip(f"netns delete {name}")


def listening():
    connections = psutil.Process().net_connections("tcp")
    return {c.laddr.ip.removeprefix("::ffff:") for c in connections if c.status == "LISTEN"}


def drive():
    # Importing `common` has set these for a Ray on one machine.
    os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="1", RAY_ADDRESS="auto", HOME=os.getcwd())
    import ray

    import tune_sgd
    from tests import toys
    from tune_sgd import PyTorchTrainer

    tune_sgd.init()
    # A whole node for each worker.
    whole = {"resources_per_worker": {"CPU": ray.nodes()[0]["Resources"]["CPU"]}}
    trainable = PyTorchTrainer.as_trainable(**toys.REGRESSION, **toys.PLAIN, **whole, num_workers=2)
    experiment = tune_sgd.sweep(trainable, path="sweep", metric="val_loss", max_iterations=1)
    error = (toys.flat(experiment.best_model(toys.mlp)) - toys.flat(toys.plain_training())).abs()
    common.require("a sweep's distance from plain PyTorch", error.max().item(), most=1e-5)

    def cut_the_link(config):
        model = toys.mlp(config)

        def hook(module, inputs):
            module.calls = getattr(module, "calls", 0) + 1
            if module.calls == 24 and ray.util.get_node_ip_address() == WORKER:
                ip("link set wire down")

        model.register_forward_pre_hook(hook)
        return model

    settings = toys.REGRESSION | toys.PLAIN | {"model_creator": cut_the_link, "timeout_s": 10}
    settings |= whole | {"check": False}  # Its steps would count towards the cut.
    with PyTorchTrainer(**settings, num_workers=2, min_workers=1, max_retries=1) as run:
        first = run.train()
        addresses = run.apply_all_workers(lambda: (ray.util.get_node_ip_address(), listening()))
        print(f"Across the link, by {first['backend']}. Listening: {addresses}")
        common.require("hosts", len({address for address, _ in addresses}), least=2)
        start = time.monotonic()
        second = run.train()
        print(f"After the cut, the epoch ended in {time.monotonic() - start:.0f} s.")
        common.require("restarts", second["restarts"], least=1)
        common.require("workers left", second["num_workers"], most=1)
        error = (toys.weights(run) - toys.flat(toys.plain_training(epochs=2))).abs().max().item()
        common.require("distance from plain PyTorch", error, most=1e-5)
    common.finish()


if __name__ == "__main__":
    main()
