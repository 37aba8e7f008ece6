"""Only tune_sgd/patches/ uses Ray's private names. Ray's installed source says which those are."""

import ast
import functools
import pkgutil
import re
from pathlib import Path

import pytest
import ray

from tests.conftest import ROOT

PACKAGE = ROOT / "tune_sgd"
RAYS_PARTS = ("_private", "air", "autoscaler", "data", "train", "tune", "util")
#: Tune's private objects that a public name leads to, so that their attributes need no underscore.
HANDLES = {"storage", "run_metadata", "temporary_state"}
#: The fields of Tune's private record of a checkpoint.
RECORD_FIELDS = {"checkpoint", "metrics"}
#: Ray happens to use these too: names of torch, transformers, Composer, Python and our history.
NOT_RAYS = {"_version", "_reset_state", "_close", "_exit", "_type", "_schema"}


def is_private(name):
    return re.fullmatch(r"_\w*[^\W_]", name) is not None


@functools.cache
def rays_private_names():
    """Those that its source defines: as a module, function, class, attribute or variable."""
    defining = re.compile(rb"\n *+(?:def |class |self\.)?(_\w+)(?:[(:]| = )")
    files = [file for part in RAYS_PARTS for file in Path(*ray.__path__, part).rglob("*.py")]
    files = [file for file in files if "thirdparty" not in str(file)]
    names = {name.decode() for file in files for name in defining.findall(file.read_bytes())}
    return names | {part for file in files for part in file.with_suffix("").parts}


@functools.cache
def nodes(tree):
    """Those that can hold a name."""
    kinds = (ast.Attribute, ast.Constant, ast.stmt)
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, kinds) or (isinstance(node, ast.Name) and node.id[0] == "_")
    ]


def defined_in(tree):
    """The names that this code defines, other than by setting them on someone else's object."""
    for node in nodes(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                yield name


def used_in(tree):
    """The private names of attributes, also those given as text, as to `getattr`."""
    for node in nodes(tree):
        match node:
            case ast.Attribute(_, name) | ast.Constant(str(name)) if is_private(name):
                yield name


def imports_from_ray(tree):
    """By the name that it has here, the dotted path of each import from Ray."""
    for node in nodes(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                if path.split(".")[0] == "ray":
                    yield alias.asname or alias.name, path


def is_private_import(path):
    """Also what a public module only passes on from a private one, unless Ray calls it API."""
    if "._" in path or path.startswith("ray.autoscaler.v2"):
        return True
    found = pkgutil.resolve_name(path)
    return "._" in getattr(found, "__module__", "") and not hasattr(found, "_annotated")


def imitated_in(tree, read_by_patches):
    """Private names of a subclass of Ray's, which Ray or our patches would take for Ray's own."""
    imported = dict(imports_from_ray(tree))
    for node in nodes(tree):
        for base in node.bases if isinstance(node, ast.ClassDef) else ():
            first, dot, rest = ast.unparse(base).partition(".")
            if first in imported:
                bases = pkgutil.resolve_name(imported[first] + dot + rest).__mro__
                theirs = read_by_patches | {name for each in bases for name in names_of(each)}
                yield from filter(is_private, theirs & {*defined_in(node), *used_in(node)})


def names_of(kind):
    methods = [each for each in vars(kind).values() if hasattr(each, "__code__")]
    return [*vars(kind), *(name for each in methods for name in each.__code__.co_names)]


def reached_through_handles(tree):
    """Such as `trial.storage.x`, and changes to a checkpoint's record."""
    for node in nodes(tree):
        match node:
            case ast.Attribute(ast.Attribute(_, handle), name) if handle in HANDLES:
                yield f"{handle}.{name}"
            case ast.Attribute(ast.Name(owner), name, ast.Store()) if name in RECORD_FIELDS:
                if owner != "self":
                    yield f"{owner}.{name}"


@functools.cache
def sources():
    return {
        file.relative_to(PACKAGE).as_posix(): ast.parse(file.read_text())
        for file in PACKAGE.rglob("*.py")
    }


@functools.cache
def our_names():
    """What the package defines outside patches/, and the private names of Ray's read inside."""
    inside = {name: name.startswith("patches/") for name in sources()}
    defined = {n for name, tree in sources().items() if not inside[name] for n in defined_in(tree)}
    read = {n for name, tree in sources().items() if inside[name] for n in used_in(tree)}
    return defined, read & rays_private_names()


def strays(tree, meets_tune=True):
    ours, read_by_patches = our_names()
    ours = ours | set(defined_in(tree)) | NOT_RAYS
    imports = [path for _, path in imports_from_ray(tree)]
    return {
        *filter(is_private_import, imports),
        *(set(used_in(tree)) & rays_private_names() - ours),
        *imitated_in(tree, read_by_patches),
        *(reached_through_handles(tree) if meets_tune else ()),
    }


def test_private_names_of_rays_are_in_one_folder():
    found = [
        (name, stray)
        for name, tree in sources().items()
        if not name.startswith("patches/")
        for stray in strays(tree, meets_tune=name.startswith(("trial/", "sweeps/", "mosaic/")))
    ]
    assert found == []


@pytest.mark.parametrize(
    ("code", "stray"),
    [
        ("from ray._private import utils", "ray._private.utils"),
        ("import ray.data._internal.logical", "ray.data._internal.logical"),
        ("ray._private.worker.global_worker", "_private"),
        ("context._execution_idx = 3", "_execution_idx"),
        ("steps = executor._topology", "_topology"),
        ("getattr(source, '_shuffle', None)", "_shuffle"),
        ("trial.storage.storage_filesystem", "storage.storage_filesystem"),
        ("stored.metrics = {}", "stored.metrics"),
        (
            "from ray.tune.utils.util import SafeFallbackEncoder",
            "ray.tune.utils.util.SafeFallbackEncoder",
        ),
        ("from ray import tune\nclass Limit(tune.Stopper):\n  _max_iter = 3", "_max_iter"),
        (
            "from ray.tune.search import BasicVariantGenerator as Base\n"
            "class Queue(Base):\n  def begin(self): self._metric = 'loss'",
            "_metric",
        ),
    ],
)
def test_a_planted_stray_is_found(code, stray):
    assert strays(ast.parse(code)) == {stray}
