"""A script's source and that of the neighbours which it imports, read without running it."""

import ast
import re
import tokenize
import zlib
from collections.abc import Iterable
from pathlib import Path

from tune_sgd.errors import SettingsError
from tune_sgd.utils.configs import Path as Keys

#: Code that ignores a key which it does not know, and code that may read one without naming it.
_LENIENT = re.compile(r"\b(wandb|run)\.config\b|parse_known_args")
_READS_ALL = re.compile(
    r"\*\*\s*[\w.]*(config|cfg|args|params)|parse_args|argv|getattr|as_dict|\.items\(|hydra"
    r"|\b(dict|vars)\([\w.]+\)|\w\([^()]*\.config\s*[,)]|\[f['\"]"
)


def trees_of(program: Path) -> dict[str, ast.Module]:
    """By the path relative to the script's folder."""
    trees: dict[str, ast.Module] = {}
    todo = [program] if program.suffix == ".py" else []
    while todo:
        path = todo.pop()
        if (name := str(path.relative_to(program.parent))) not in trees:
            trees[name] = _parsed(path)
            todo += _imported(trees[name], path, program.parent)
    return trees


def checksums_of(program: Path) -> dict[str, str]:
    """A comment or a change of layout makes no difference."""
    texts = {name: ast.unparse(tree).encode() for name, tree in trees_of(program).items()}
    texts = texts or {program.name: program.read_bytes()}
    return {name: f"{zlib.crc32(text):08x}" for name, text in texts.items()}


def unread(program: Path, searched: Iterable[Keys]) -> list[Keys]:
    """The keys that the script is sure to ignore. A strict parser refuses those by itself."""
    trees = trees_of(program)
    text = "\n".join(map(ast.unparse, trees.values())).replace("-", "_")
    is_whole = not any(map(_passes_config_on, trees.values()))
    if not _LENIENT.search(text) or _READS_ALL.search(text) or not is_whole:
        return []
    words = set(re.findall(r"\w+", re.sub(r"\b\w+=(?!=)", "", text).replace("__", "")))
    names = {path: str(path[-1]).rpartition(".")[2].replace("-", "_") for path in searched}
    return [path for path, name in names.items() if name not in words]


def _passes_config_on(tree: ast.Module) -> bool:
    """Whether it gives a config to what it has imported, which may be an installed library's."""
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    imported = {(each.asname or each.name).partition(".")[0] for n in imports for each in n.names}
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        has_config = any(getattr(each, "id", "") in ("config", "cfg", "args") for each in given)
        if has_config and ast.unparse(call.func).partition(".")[0] in imported - {"wandb"}:
            return True
    return False


def _parsed(path: Path) -> ast.Module:
    try:
        with tokenize.open(path) as file:
            return ast.parse(file.read(), str(path))
    except (SyntaxError, UnicodeDecodeError) as error:
        raise SettingsError(f"{path} is no valid Python: {error}.") from None


def _imported(tree: ast.Module, path: Path, folder: Path) -> list[Path]:
    stems = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            stems += [folder.joinpath(*each.name.split(".")) for each in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = path.parents[node.level - 1] if node.level else folder
            package = start.joinpath(*(node.module or "").split("."))
            stems += [package, *(package / each.name for each in node.names)]
    files = (file for stem in stems for file in (Path(f"{stem}.py"), stem / "__init__.py"))
    return [file for file in files if file.is_relative_to(folder) and file.is_file()]
