import gc
import os
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "release_tests"))

from local_ray import keep_ray_local  # noqa: E402

keep_ray_local()
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
os.environ["OMP_NUM_THREADS"] = "1"

import psutil  # noqa: E402
import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

#: CPUs and GPUs are logical, so two cores can stand for many.
BIG_RAY = {"num_cpus": 9, "num_gpus": 4}
_ACTORS = (
    *("ray::ReplicaActor", "ray::PyTorch", "ray::Mosaic", "ray::LoopTrainable"),
    *("ray::Lightning", "ray::Transformers"),
)
#: What plain processes are forked with, if a test of these frameworks is to run.
_FRAMEWORKS = ["tune_sgd.lightning.runner", "pytorch_lightning", "tune_sgd.huggingface.runner"]
_running = {}


def pytest_collection_modifyitems(items):
    for item in items:
        if "start_ray" in item.fixturenames:
            item.add_marker(pytest.mark.ray)
    # Quick tests first, then those that share one Ray.
    items.sort(key=_ray_needed)


def _ray_needed(item):
    if not item.get_closest_marker("ray"):
        return 0
    kinds = enumerate(["big_ray", "any_trainer", "small_ray", "unforked_ray"], 1)
    return next((place for place, kind in kinds if kind in item.fixturenames), 5)


@pytest.fixture(autouse=True, scope="module")
def _pickle_tests_by_value(request):
    """Spares every replica the import of the test's module, with pytest and Tune."""
    import cloudpickle

    cloudpickle.register_pickle_by_value(request.module)
    if "ray" in sys.modules:
        import ray.cloudpickle

        ray.cloudpickle.register_pickle_by_value(request.module)


def pytest_collection_finish(session):
    if any(item.get_closest_marker("frameworks") for item in session.items):
        from tests import process_launcher

        process_launcher.PRELOAD += _FRAMEWORKS


_frozen = {"modules": 0}


@pytest.fixture(autouse=True)
def _freeze_imports():
    """Replicas in this process collect garbage at each build, which would visit every import."""
    if len(sys.modules) > _frozen["modules"] + 100:
        gc.collect()
        gc.freeze()
        _frozen["modules"] = len(sys.modules)


@pytest.fixture(scope="session")
def start_ray():
    """Gives a Ray with these options, keeping the one that runs if it is such. None stops it."""
    import ray

    import tune_sgd

    def start(options):
        if _running.get("options") != options or not ray.is_initialized():
            ray.shutdown()
            if options is not None:
                tune_sgd.init(**options)
            _running["options"] = options

    yield start
    ray.shutdown()


@pytest.fixture
def unforked_ray(start_ray):
    """Its workers are new processes, as they are on a cluster."""
    start_ray(BIG_RAY | {"runtime_env": {"env_vars": {"TUNE_SGD_FORK": "0"}}})


@pytest.fixture
def big_ray(start_ray):
    start_ray(BIG_RAY)


@pytest.fixture
def small_ray(start_ray):
    start_ray({"num_cpus": 2, "num_gpus": 0})


@pytest.fixture(scope="module")
def no_ray(start_ray):
    start_ray(None)


def leftovers():
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            title = " ".join(process.cmdline())
            is_rank = "forkserver" in title and process.ppid() != os.getpid()
            if is_rank or title.startswith(_ACTORS):
                found.append(f"process {process.pid}: {title[:40]}")
        except psutil.Error:
            continue
    ray = sys.modules.get("ray")
    if ray is not None and ray.is_initialized():
        groups = ray.util.placement_group_table().values()
        found += [f"placement group {g['bundles']}" for g in groups if g["state"] != "REMOVED"]
    return found


def wait_until(condition, limit_s=30):
    deadline = time.monotonic() + limit_s
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return met


def is_alive(process):
    """Takes a process or its id, which may end at any moment."""
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def has_all_cpus():
    import ray

    total = ray.cluster_resources()["CPU"]
    return wait_until(lambda: ray.available_resources().get("CPU") == total, limit_s=3)


@pytest.fixture
def bare_tune(request):
    """For runs without our workarounds, in which Ray can lose CPUs that the next test needs."""
    yield
    ray = sys.modules["ray"]
    if "small_ray" in request.fixturenames and ray.is_initialized() and not has_all_cpus():
        ray.shutdown()


@pytest.fixture
def no_actors(monkeypatch):
    """Puts every trainer's replicas in plain processes, for code that names the public class."""
    from tests.quick_trainer import OnProcesses
    from tune_sgd.pool.base_trainer import BaseTrainer

    monkeypatch.setattr(BaseTrainer, "_launcher_class", vars(OnProcesses)["_launcher_class"])


@pytest.fixture(autouse=True)
def _nothing_is_left():
    def segments():
        names = os.listdir("/dev/shm") if os.path.isdir("/dev/shm") else []
        # The second is OpenMP's own, in conda's torch.
        return {name for name in names if not name.startswith(("sem.mp-", "__KMP_"))}

    before, segments_before = set(leftovers()), segments()
    yield
    assert wait_until(lambda: set(leftovers()) <= before), set(leftovers()) - before
    # A plain DataLoader in a parallel test may name a segment for an instant.
    assert wait_until(lambda: segments() <= segments_before), segments()


@pytest.fixture
def trials():
    from tests.trials import Trials

    yield (made := Trials())
    made.close()


@pytest.fixture
def growing(monkeypatch):
    from tests.growing import Growing
    from tune_sgd.pool.pace import Pace

    made, record = Growing(), Pace.record
    monkeypatch.setattr(
        Pace, "record", lambda pace, size, _: record(pace, size, made.seconds(size))
    )
    yield made
    made.close()


@pytest.fixture
def trainer():
    """Makes PyTorchTrainers whose replicas are plain processes, and shuts them down."""
    from tests import toys
    from tests.quick_trainer import QuickTrainer

    made = []

    def make(num_workers=2, **settings):
        made.append(QuickTrainer(**{**toys.REGRESSION, **settings}, num_workers=num_workers))
        return made[-1]

    yield make
    for each in made:
        each.shutdown()
