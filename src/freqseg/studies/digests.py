"""Digests of the code and the objects that determine a run's result."""

import ast
import copyreg
import dis
import hashlib
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

from freqseg.errors import FreqsegError

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A deny list, so that a new module is hashed by default.
PRESENTATION_PACKAGES = ("analysis", "cli", "reports", "studies")
RESULT_MODULES = ("studies/noise.py", "studies/parts.py", "studies/sites.py", "studies/worker.py")
# The package digest covers freqseg. A torch or NumPy upgrade changes only rounding, as another CPU does.
UNVERSIONED_PACKAGES = sys.stdlib_module_names | {"freqseg", "numpy", "torch"}
_CLASS_METADATA = {
    *("__annotate_func__", "__annotations_cache__", "__dict__", "__doc__", "__firstlineno__", "__module__"),
    *("__slotnames__", "__weakref__", "__dataclass_fields__", "_abc_impl"),
}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def hash_values(*values: Any) -> str:
    """Return a 16-digit hash of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


@cache
def hash_package(directory: Path = PACKAGE_DIRECTORY) -> str:
    """Hash the syntax trees of the modules that read data, train, predict and score."""
    paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("[!.]*.py")}
    return hash_values(
        {
            name: _serialize_syntax(_parse_file(path))
            for name, path in paths.items()
            if name in RESULT_MODULES or name.partition("/")[0] not in PRESENTATION_PACKAGES
        }
    )


def hash_import_path(module_name: str, attribute: str, directory: Path) -> str:
    """Hash the code behind `module_name:attribute` without executing it. `directory` precedes `sys.path`.

    In a single-file module, only the definitions that `attribute` refers to are hashed, so that adding
    another network to the file does not invalidate this one's runs.
    """
    search_path = [str(directory), *sys.path]
    files = _find_source_files(module_name, search_path)
    if len(files) != 1 or "." in module_name:
        return hash_values(_describe_modules([module_name], search_path))
    tree = _select_statements(_parse_file(files[0]), attribute.partition(".")[0])
    return hash_values(_serialize_syntax(tree), _describe_modules(_list_imports(tree), search_path))


def hash_object(value: object) -> str:
    """Hash a live function, class or instance: its bytecode, its state and the globals that it reads.

    Bytecode is what will run, whereas the source file may have been edited since the import.
    """
    return hash_values(_ObjectSerializer().serialize(value))


def _parse_file(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), path)
    except SyntaxError as error:
        raise FreqsegError(f"{path}, line {error.lineno}, is not valid Python: {error.msg}.") from error


def _serialize_syntax(node: Any) -> Any:
    """Omit docstrings and empty fields. A new Python version adds fields, which are empty in older code."""
    match node:
        case ast.Constant(value):
            return ascii(value)
        case ast.AST():
            fields = {name: _serialize_syntax(value) for name, value in ast.iter_fields(node)}
            return [type(node).__name__, {name: value for name, value in fields.items() if value}]
        case list():
            return [
                _serialize_syntax(item)
                for item in node
                if not (isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant))
            ]
    return node


def _select_statements(module: ast.Module, name: str) -> ast.Module:
    """Drop the `__main__` guard, and the functions and classes that `name` does not reach."""
    statements: list[ast.stmt] = [
        statement
        for statement in module.body
        if not (isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'")
    ]
    names, previous_count = {name}, 0
    while len(names) > previous_count:
        previous_count = len(names)
        selected = [
            statement
            for statement in statements
            # A decorator may register its function elsewhere.
            if not isinstance(statement, _DEFINITIONS) or statement.decorator_list or statement.name in names
        ]
        names |= {node.id for root in selected for node in ast.walk(root) if isinstance(node, ast.Name)}
    is_dynamic = not names.isdisjoint({"globals", "eval", "vars", "__name__"})
    return ast.Module(statements if is_dynamic else selected, [])


def _list_imports(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def _find_source_files(module_name: str, search_path: Sequence[str]) -> list[Path]:
    """Return the files of a module's top-level package, unless it is an installed library."""
    name = module_name.partition(".")[0]
    if name in UNVERSIONED_PACKAGES:
        return []
    PathFinder.invalidate_caches()
    spec = PathFinder.find_spec(name, search_path) or getattr(sys.modules.get(name), "__spec__", None)
    if spec is None:
        return []
    locations = [Path(location) for location in spec.submodule_search_locations or [spec.origin or ""]]
    if any(map(_is_installed, locations)):
        return []
    files = (path for location in locations for path in (location, *sorted(location.rglob("[!.]*.py"))))
    return [path for path in files if path.suffix == ".py"]


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


_list_distributions = cache(metadata.packages_distributions)


def _get_library_versions(package: str) -> list[str]:
    if package in UNVERSIONED_PACKAGES:
        return []
    # A local version such as "+cpu" names the build, which may differ between machines.
    return sorted(metadata.version(name).partition("+")[0] for name in _list_distributions().get(package, []))


def _describe_modules(module_names: Iterable[str], search_path: Sequence[str]) -> Any:
    """Describe modules and their transitive imports: user code by its syntax, libraries by version."""
    descriptions: dict[str, Any] = {}
    pending = list(module_names)
    while pending:
        if (name := pending.pop().partition(".")[0]) not in descriptions:
            trees = [_parse_file(path) for path in _find_source_files(name, search_path)]
            descriptions[name] = _serialize_syntax(trees) or _get_library_versions(name)
            pending += [imported for tree in trees for imported in _list_imports(tree)]
    return descriptions


def is_library(module_name: str | None) -> bool:
    name = (module_name or "").partition(".")[0]
    file = getattr(sys.modules.get(name), "__file__", None)
    return name in UNVERSIONED_PACKAGES or bool(file and _is_installed(Path(file)))


class _ObjectSerializer:
    """Converts an object graph to JSON values that are equal across processes."""

    def __init__(self) -> None:
        self.visited: dict[int, tuple[int, object]] = {}  # Holding the object keeps its id unique.

    def serialize(self, value: Any) -> Any:
        if value is None or isinstance(value, str | bytes | int | float | complex):
            return ascii(value)
        if type(value) in (tuple, frozenset, set):
            items = value if isinstance(value, tuple) else sorted(value, key=hash_object)
            return [self.serialize(item) for item in items]
        if id(value) in self.visited:
            return ["reference", self.visited[id(value)][0]]
        self.visited[id(value)] = len(self.visited), value
        return self.serialize(self._get_state(value))

    def _get_state(self, value: Any) -> Any:
        match value:
            case torch.Tensor():
                content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
                return str(value.dtype), *value.shape, value.requires_grad, hashlib.sha256(content).digest()
            case ModuleType():
                return value.__name__, hash_values(_describe_modules([value.__name__], sys.path))
            case type() | FunctionType() if is_library(value.__module__):
                versions = _get_library_versions(value.__module__.partition(".")[0])
                # A library's decorator keeps the user's function in the closure.
                return value.__module__, value.__qualname__, *versions, _get_closure(value)
            case type():
                members = tuple(item for item in vars(value).items() if item[0] not in _CLASS_METADATA)
                return value.__bases__, members
            case FunctionType():
                defaults = value.__defaults__, value.__kwdefaults__
                return _get_instructions(value.__code__, value.__globals__), defaults, _get_closure(value)
            case staticmethod() | classmethod():
                return value.__func__
            case property():
                return value.fget, value.fset
            case cached_property():
                return value.func
        try:  # The pickle protocol exposes the state of any other object.
            reducer = copyreg.dispatch_table.get(type(value))
            state = reducer(value) if reducer else value.__reduce_ex__(4)
        except TypeError, RuntimeError:
            return type(value)
        if isinstance(state, str):
            return state, getattr(value, "__wrapped__", None)
        return *state[:3], *(tuple(items or ()) for items in state[3:5])


def _get_closure(function: Any) -> tuple[Any, ...]:
    cells = getattr(function, "__closure__", None) or ()
    return tuple(cell.cell_contents for cell in cells if cell != CellType())  # An empty cell has no contents.


def _get_instructions(code: CodeType, namespace: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return each operation with its operand. Global names and imports are resolved to their objects."""
    instructions: list[Any] = [code.co_varnames]
    for instruction in dis.get_instructions(code):
        operand = instruction.argval
        if isinstance(operand, CodeType):
            operand = _get_instructions(operand, namespace)
        elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            operand = operand, namespace.get(operand)
        elif instruction.opname == "IMPORT_NAME":
            operand = operand, hash_values(_describe_modules([operand], sys.path))
        instructions.append((instruction.opname, operand))
    return tuple(instructions)
