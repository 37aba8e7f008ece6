"""Whole sweeps under random kills and on a disk that fills. Each must end as the unbroken one.

It kills only its own descendants. A failed case keeps its folder and its log.
"""

import argparse
import collections
import contextlib
import ctypes
import itertools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import common
import psutil
from soak.cases import ADDED, CASES

from tune_sgd.storage import commands, ledger

#: A sweep that saves nothing for so long, with no new fault, counts as hung.
PATIENCE_S = 120
PR_SET_CHILD_SUBREAPER = 36
#: The starts of the titles that Ray gives these processes.
TITLES = {
    "replica": ("ray::ReplicaActor",),
    "coordinator": (
        "ray::PyTorch",
        "ray::Loop",
        "ray::Lightning",
        "ray::Transformers",
        "ray::Script",
    ),
}


class Call:
    """One call of `sweep`, in a process of its own."""

    def __init__(self, name, path, log):
        self.path = path
        self.is_to_steer = CASES[name].is_steered and not path.exists()
        command = [sys.executable, "-m", "soak.driver", name, path]
        with log.open("a") as output:
            self.driver = subprocess.Popen(command, stdout=output, stderr=output)

    @property
    def saves(self):
        file = self.path / ledger.FILE
        return file.read_text().count('"event": "saved"') if file.exists() else 0

    def wait_for_save(self):
        """Returns False if the call ends first."""
        before, deadline = self.saves, time.monotonic() + PATIENCE_S
        while self.driver.poll() is None:
            if self.saves > before:
                if self.is_to_steer:
                    self.is_to_steer = False
                    commands.stop(self.path, [*ledger.read_ledger(self.path).trials][2])
                    commands.add(self.path, ADDED, None)
                return True
            assert time.monotonic() < deadline, "It hangs."
            time.sleep(0.01)
        return False

    def finish(self):
        """Returns the driver's exit status."""
        while self.wait_for_save():
            pass
        check_all_end(descendants(), 30)
        return self.driver.returncode


def title(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline()).strip()
    return ""


def check_all_end(processes, timeout_s):
    _, alive = psutil.wait_procs(processes, timeout_s)
    assert not alive, f"It left {list(map(title, alive))}."


def descendants():
    return psutil.Process().children(recursive=True)


def actors(kind):
    def has_title(process):
        return title(process).startswith(TITLES[kind])

    found = []
    for process in descendants():
        with contextlib.suppress(psutil.Error):
            # A loader's subprocess has its replica's title.
            if has_title(process) and not has_title(process.parent()):
                found.append(process)
    return found


def kill_actors(start, rng, most, counts):
    call = start()
    while counts["replica"] + counts["coordinator"] < most:
        # Most kills follow soon after a save. The others fall into the recovery from the last.
        if is_in_recovery := counts.total() and rng.random() < 0.25:
            time.sleep(rng.uniform(0, 2))
        if not is_in_recovery and not call.wait_for_save():
            break
        time.sleep(rng.expovariate(5))
        if victims := actors(kind := rng.choice(list(TITLES))):
            with contextlib.suppress(psutil.NoSuchProcess):
                rng.choice(victims).kill()
                counts[kind] += 1
    assert call.finish() == 0


def kill_driver(start, rng, most, counts):
    while counts["driver"] < most:
        call = start()
        if not all(call.wait_for_save() for _ in range(rng.randint(1, 8))):
            assert call.finish() == 0
            return
        time.sleep(rng.expovariate(10))
        call.driver.kill()
        counts["driver"] += call.finish() < 0
    assert start().finish() == 0


def fill_disk(start, rng, most, counts):
    """Leaves too little room for a checkpoint, for longer than any write is tried again."""
    call = start()
    assert all(call.wait_for_save() for _ in range(rng.randint(2, 8)))
    with (ballast := call.path.parent / "ballast").open("wb", buffering=0) as file:
        with contextlib.suppress(OSError):
            while file.write(bytes(4096)):
                pass
        file.truncate(file.tell() - rng.choice([0, 4096, 8192]))
    time.sleep(rng.choice([4, 30]))
    ballast.unlink()
    counts["full disk"] += 1
    # It may end with an error, but then the same call must go on.
    assert call.finish() == 0 or start().finish() == 0


@contextlib.contextmanager
def small_disk(folder):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        shutil.copytree(folder, folder.with_name("copy of the disk"))
        subprocess.run(["umount", folder], check=True)


def soak(name, folder, quotas, rng, counts):
    log, unbroken, runs = folder / "log.txt", folder / "unbroken", itertools.count()
    assert Call(name, unbroken, log).finish() == 0
    with small_disk(folder / "disk") as disk:
        for fault, most in quotas.items():
            own = collections.Counter()
            while own.total() < most:
                path = (disk if fault is fill_disk else folder) / f"{fault.__name__}-{next(runs)}"
                fault(lambda path=path: Call(name, path, log), rng, most, own)
                check = [sys.executable, "-m", "soak.outcomes", name, path, unbroken]
                assert subprocess.run(check).returncode == 0, path
            counts += own


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--kills", type=int, default=25, help="of actors, in each case")
    parser.add_argument("--driver-kills", type=int, default=2, help="in each case")
    parser.add_argument("--full-disks", type=int, default=1, help="in each case")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--unshared", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.unshared:
        # With mounts of its own it needs no root, and leaves no disk behind.
        os.execvp("unshare", ["unshare", "-rm", sys.executable, *sys.argv, "--unshared"])
    # Orphans stay among the descendants, where `finish` sees them.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    quotas = {kill_actors: args.kills, kill_driver: args.driver_kills, fill_disk: args.full_disks}
    counts, failed, segments = collections.Counter(), 0, set(os.listdir("/dev/shm"))
    for name in args.only:
        folder, start = Path(tempfile.mkdtemp(prefix=f"soak-{name}-")), time.monotonic()
        try:
            soak(name, folder, quotas, random.Random(f"{args.seed} {name}"), counts)
        except AssertionError:
            print(f"{traceback.format_exc()}{name} failed: see {folder}", flush=True)
            failed += 1
            for process in descendants():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        else:
            shutil.rmtree(folder)
            print(f"{name}: {time.monotonic() - start:.0f} s. So far {dict(counts)}", flush=True)
    check_all_end(descendants(), 30)
    common.require("cases that failed", failed, most=0)
    left = set(os.listdir("/dev/shm")) - segments
    print(f"Left in /dev/shm: {sorted(left)}")
    # The C library names a semaphore for an instant as it makes it, which no caller can avoid.
    common.require("segments left", sum(not name.startswith("sem.") for name in left), most=0)
    common.finish()


if __name__ == "__main__":
    main()
