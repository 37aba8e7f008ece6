"""What a function's code says, and which outer values it uses, whichever Python compiled it."""

import ast
import bisect
import contextlib
import dis
import functools
import linecache
import warnings
from types import CodeType
from typing import Any, NamedTuple

from tune_sgd.utils.inspection import codes_in, inner_codes

#: Instructions that come and go with the formatting, or with the statements around a function.
_NOISE = {"NOP", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOT_TAKEN", "COPY"}
_WRITES = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR"}
#: Fields of the syntax tree that do not change what the code computes.
_IDLE_FIELDS = {"annotation", "returns", "type_params", "type_comment", "kind", "ctx"}
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Use(NamedTuple):
    """An expression such as `args.model["width"]`, as its name and the keys that follow."""

    path: tuple[str, ...]
    is_global: bool
    #: Whether the code assigns to it, or to a part of it.
    is_write: bool


class _Instruction(NamedTuple):
    name: str
    value: Any
    #: The line and column at which its expression begins, if Python kept them.
    start: tuple[int, int] | None


@functools.lru_cache(4096)
def uses_of(code: CodeType) -> frozenset[Use]:
    """The uses of globals, captured variables and arguments, also by nested functions."""
    steps = _instructions(code)
    written = {step.start for step in steps if step.name in _WRITES}
    cells = (*code.co_freevars, *code.co_cellvars)
    uses = set()
    for index, step in enumerate(steps):
        is_global = step.name in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL")
        if step.name == "STORE_GLOBAL" or (
            step.name == "STORE_DEREF" and step.value in code.co_freevars
        ):
            uses.add(Use((step.value,), is_global, is_write=True))
        # Newer Pythons load a cell itself, to make a closure, as if it were a local.
        elif (
            is_global
            or (step.name.startswith("LOAD_FAST") and step.value not in cells)
            or (step.name.startswith("LOAD_") and step.name.endswith("DEREF"))
        ):
            keys, last = _keys_after(steps, index)
            # For a name that has no place of its own, `name[key] = value` at least is known.
            after = [each.name.partition("_")[0] for each in steps[last + 1 : last + 2]]
            after += [each.name for each in steps[last + 2 : last + 3]]
            start = steps[last].start
            is_write = start in written if start else after == ["LOAD", "STORE_SUBSCR"]
            uses.add(Use((step.value, *keys), is_global, is_write))
    for inner in inner_codes(code):
        uses |= {u for u in uses_of(inner) if u.is_global or u.path[0] in inner.co_freevars}
    return frozenset(use for use in uses if not use.path[0].startswith("__"))


def names_in(code: CodeType) -> set[str]:
    """Every name and text by which the code might ask for a field."""
    names = set(code.co_names)
    for constant in code.co_consts:
        parts = constant if isinstance(constant, tuple | frozenset) else [constant]
        names.update(part for part in parts if isinstance(part, str))
    return names.union(*map(names_in, inner_codes(code)))


@functools.lru_cache(4096)
def syntax_of(code: CodeType, filename: str) -> str | None:
    """The function's syntax tree as text. None if no source is found that compiles to `code`."""
    linecache.checkcache(filename)
    source = _parsed("".join(linecache.getlines(filename)))
    if source is None:
        return None
    tree, codes = source
    twins = [each for each in codes if each.co_firstlineno == code.co_firstlineno]
    # The file may have been edited since it was imported.
    if bytecode_of(code) not in map(bytecode_of, twins):
        return None
    found = [
        node for node in ast.walk(tree) if isinstance(node, _Definition) and _is_at(node, code)
    ]
    if not found:
        return None
    # Of lambdas inside each other, the innermost comes last.
    node = found[-1]
    # A function's name is its caller's business, and its defaults count by their values.
    arguments = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
    parts = [arguments, getattr(node, "decorator_list", []), node.body]
    return ascii(_outline(parts, _local_names(node)))


def bytecode_of(code: CodeType) -> str:
    """The instructions as text, without docstrings and lines. Each Python has its own."""

    def shown(value: Any) -> Any:
        if isinstance(value, CodeType):
            return bytecode_of(value)
        return sorted(map(ascii, value)) if isinstance(value, frozenset) else value

    return ascii([(step.name, shown(step.value)) for step in _instructions(code)])


def _instructions(code: CodeType) -> list[_Instruction]:
    steps: list[_Instruction] = []
    offsets: list[int] = []
    jumps = []
    for each in dis.get_instructions(code):
        if each.opname in _NOISE:
            continue
        line, _, column, end = each.positions or (None,) * 4
        start = (line, column) if line and column is not None and end else None
        name = each.opname.replace("LOAD_METHOD", "LOAD_ATTR").replace("_BORROW", "")
        if each.opcode in dis.hasjrel:
            jumps.append(len(steps))
        if name.count("_FAST") == 2:
            # Python 3.13 joins two of these on one line, and keeps the place of the first.
            first, second = name.replace("_FAST_", "_FAST ").split()
            steps.append(_Instruction(first, each.argval[0], start))
            steps.append(_Instruction(second, each.argval[1], None))
        else:
            is_subscript = name == "BINARY_OP" and each.argrepr == "[]"
            steps.append(
                _Instruction("BINARY_SUBSCR" if is_subscript else name, each.argval, start)
            )
        offsets += [each.offset] * (len(steps) - len(offsets))
    for index in jumps:
        steps[index] = steps[index]._replace(value=bisect.bisect_left(offsets, steps[index].value))
    return steps


def _keys_after(steps: list[_Instruction], index: int) -> tuple[list[str], int]:
    """The attributes and text keys that follow a name, and the index of their last instruction."""
    keys: list[str] = []
    while index + 2 < len(steps):
        step, after = steps[index + 1 : index + 3]
        if step[:2] == ("LOAD_ATTR", "get") and _is_text(after):
            return [*keys, after.value], index + 1
        if step.name in ("DICT_MERGE", "DICT_UPDATE"):
            return [*keys, "keys"], index
        if step.name.endswith("_ATTR") and step.name != "LOAD_SUPER_ATTR":
            index += 1
        elif _is_text(step) and after.name.endswith("_SUBSCR"):
            index += 2
        else:
            break
        keys.append(step.value)
    return keys, index


def _is_text(step: _Instruction) -> bool:
    return step.name == "LOAD_CONST" and isinstance(step.value, str)


@functools.lru_cache(32)
def _parsed(text: str) -> tuple[ast.Module, list[CodeType]] | None:
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(SyntaxError, ValueError):
        tree = ast.parse(text)
        # A notebook's cell may await at its top level.
        module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        return tree, list(codes_in(module))[1:]
    return None


def _is_at(node: _Definition, code: CodeType) -> bool:
    if not isinstance(node, ast.Lambda):
        first_line = [*node.decorator_list, node][0].lineno
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    # One line may have several lambdas, so this goes by where the last expression begins.
    last = max((step.start for step in _instructions(code) if step.start), default=(0, 0))
    body = node.body
    return node.lineno == code.co_firstlineno and (
        (body.lineno, body.col_offset) <= last < (body.end_lineno or 0, body.end_col_offset or 0)
    )


def _local_names(function: _Definition) -> dict[str, int]:
    """Numbers for the variables that only this function knows, so that they may be renamed."""
    nodes = list(ast.walk(function))
    shared = {each.arg for each in nodes if isinstance(each, ast.arg)}
    for each in nodes:
        if isinstance(each, ast.ClassDef):
            shared.update(part.id for part in ast.walk(each) if isinstance(part, ast.Name))
    names = [n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    names.sort(key=lambda name: (name.lineno, name.col_offset))
    own = dict.fromkeys(name.id for name in names if name.id not in shared)
    return {name: number for number, name in enumerate(own)}


def _outline(node: Any, local_names: dict[str, int]) -> Any:
    """Unlike `ast.dump`, leaves out empty fields, of which each Python has other ones."""
    if isinstance(node, list):
        return [_outline(item, local_names) for item in node if not _is_idle(item)]
    if isinstance(node, ast.Name):
        return "Name", local_names.get(node.id, node.id)
    if isinstance(node, ast.JoinedStr):
        parts = [part for part in node.values if getattr(part, "value", None) != ""]
        return "JoinedStr", _outline(parts, local_names)
    if isinstance(node, ast.AnnAssign) and node.value is not None:
        node = ast.Assign([node.target], node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = {
        k: _outline(v, local_names) for k, v in ast.iter_fields(node) if k not in _IDLE_FIELDS
    }
    return type(node).__name__, sorted(item for item in fields.items() if item[1] not in (None, []))


def _is_idle(node: Any) -> bool:
    """Whether it is a docstring, a `...` or a `pass`."""
    is_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_constant or isinstance(node, ast.Pass)
