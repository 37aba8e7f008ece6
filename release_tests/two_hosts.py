"""Trains across two Ray nodes in network namespaces of its own, then cuts the link between them.

It needs root and iproute2. The namespaces have no route to anything but each other.
"""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import common
import psutil

HEAD, WORKER = "198.18.0.1", "198.18.0.2"
SPACES = {HEAD: f"tune-sgd-{os.getpid()}-a", WORKER: f"tune-sgd-{os.getpid()}-b"}
RAY = str(Path(sys.executable).with_name("ray"))


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


def inside(address, *command):
    return subprocess.Popen(["ip", "netns", "exec", SPACES[address], *command])


def start_node(address, *options):
    options = (*options, "--num-cpus=1", f"--node-ip-address={address}", "--block")
    return inside(address, RAY, "start", "--log-style=record", "--disable-usage-stats", *options)


def main():
    # As on real machines: nothing tells gloo which interface to use.
    for name in ("GLOO_SOCKET_IFNAME", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_ADDRESS"):
        del os.environ[name]
    subprocess.run([RAY, "get-auth-token", "--generate"], check=True, stdout=subprocess.DEVNULL)
    made = []
    try:
        for name in SPACES.values():
            ip(f"netns add {name}")
            made.append(name)
        ip(f"link add wire netns {SPACES[HEAD]} type veth peer name wire netns {SPACES[WORKER]}")
        for address, name in SPACES.items():
            ip(f"-n {name} address add {address}/30 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        start_node(HEAD, "--head", "--port=6379", "--include-dashboard=false")
        start_node(WORKER, f"--address={HEAD}:6379")
        sys.exit(inside(HEAD, sys.executable, __file__, "drive").wait(timeout=400))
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
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
    import ray

    from tests import toys
    from tune_sgd import PyTorchTrainer

    def wait_for(condition):
        deadline = time.monotonic() + 60
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.2)

    def head_listens():
        with socket.socket() as probe:
            return probe.connect_ex((HEAD, 6379)) == 0

    wait_for(head_listens)
    ray.init(address=f"{HEAD}:6379", _node_ip_address=HEAD, logging_level="ERROR")
    wait_for(lambda: len(ray.nodes()) == 2)

    def cut_the_link(config):
        model = toys.mlp(config)

        def hook(module, inputs):
            module.calls = getattr(module, "calls", 0) + 1
            if module.calls == 24 and ray.util.get_node_ip_address() == WORKER:
                ip("link set wire down")

        model.register_forward_pre_hook(hook)
        return model

    settings = toys.REGRESSION | toys.PLAIN | {"model_creator": cut_the_link, "timeout_s": 10}
    with PyTorchTrainer(**settings, num_workers=2, min_workers=1, max_retries=1) as run:
        first = run.train()
        addresses = run.apply_all_workers(lambda: (ray.util.get_node_ip_address(), listening()))
        print(f"Across the link, by {first['backend']}. Listening: {addresses}")
        common.target("hosts", len({address for address, _ in addresses}), least=2)
        start = time.monotonic()
        second = run.train()
        print(f"After the cut, the epoch ended in {time.monotonic() - start:.0f} s.")
        common.target("restarts", second["restarts"], least=1)
        common.target("workers left", second["num_workers"], most=1)
        error = (toys.weights(run) - toys.flat(toys.plain_training(epochs=2))).abs().max().item()
        common.target("distance from plain PyTorch", error, most=1e-5)
    common.finish()


if __name__ == "__main__":
    drive() if sys.argv[1:] == ["drive"] else main()
