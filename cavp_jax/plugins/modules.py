"""The code that a plug-in in a user's module needs, read from the files without importing them.

That is its definition, the definitions that this names, directly or not, and the statements by
which those modules act when they are imported.
"""

import ast
import dis
import functools
import importlib.machinery
import importlib.util
import inspect
import pathlib
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

LIBRARIES = ("cavp_jax", "optax")  # A run records their versions, and not their source.

Chain = tuple[str, ...]  # A name with the attributes that are read from it, as in `args.rate`.
Need = tuple[str, Chain]  # A module, and what is needed of it. An empty chain is all of it.

_NOTHING: Chain = ("",)  # Of a module that is only imported, only what it does then is needed.
_REFLECTION = {("globals",), ("eval",), ("exec",), ("sys", "modules")}  # These may reach any name.
_NEVER_ON_IMPORT = ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")


def find(name: str) -> importlib.machinery.ModuleSpec | None:
    """Finds a module. Unlike `importlib.util.find_spec`, this does not run its packages."""
    parent, _, last = name.rpartition(".")
    if not parent or name in sys.modules:
        try:
            return importlib.util.find_spec(name)
        except ValueError:  # A notebook's `__main__` has no file.
            return None
    places = getattr(find(parent), "submodule_search_locations", None)
    return importlib.machinery.PathFinder.find_spec(last, list(places)) if places else None


def location(name: str) -> str:
    """Returns where Python finds a dotted name's top-level package, without importing it."""
    spec = find(name.partition(".")[0])
    return next(iter(spec.submodule_search_locations or [spec.origin or ""])) if spec else ""


def is_users(module: str, plugin: str) -> bool:
    """Returns whether a module is in the plug-in's package, or in any that is not installed."""
    package = module.partition(".")[0]
    if package in (*LIBRARIES, "__main__") or package in sys.stdlib_module_names:
        return False
    place = location(package)
    is_installed = "site-packages" in place or "dist-packages" in place
    return package == plugin.partition(".")[0] or not is_installed


def parse(module: str) -> ast.Module | None:
    """Returns a module's syntax tree, if it has a Python file."""
    origin = str(getattr(find(module), "origin", None))
    return ast.parse(pathlib.Path(origin).read_bytes(), origin) if origin.endswith(".py") else None


def imported_from(node: ast.ImportFrom, module: str) -> str:
    """Returns the absolute name of what a statement in `module` imports from."""
    is_package = getattr(find(module), "submodule_search_locations", None)
    package = module if is_package else module.rpartition(".")[0]
    if node.level and not package:  # It fails, as in a `try` whose other branch does not.
        return node.module or module
    return importlib.util.resolve_name("." * node.level + (node.module or ""), package)


def outline(node: Any) -> Any:
    """Returns a syntax tree as plain values. `ast.unparse` and `ast.dump` vary with Python."""
    if isinstance(node, list):
        return [outline(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    filled = {name: value for name, value in ast.iter_fields(node) if value not in (None, [])}
    return type(node).__name__, {name: outline(value) for name, value in filled.items()}


def strip_prose(tree: ast.AST) -> None:
    """Removes docstrings and type annotations, which change no result."""
    for node in ast.walk(tree):
        if isinstance(node, ast.AnnAssign):
            node.annotation = ast.copy_location(ast.Constant(None), node)
        elif isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Module):
            body = [statement for statement in node.body if not _is_prose(statement)]
            node.body = body or [ast.fix_missing_locations(ast.Pass())]


def _is_prose(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def chains(code: types.CodeType) -> set[Chain]:
    """Returns the global names that code or its inner functions read, with their attributes."""
    found: list[list[str]] = []
    goes_on = False
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            found.append([step.argval])
            goes_on = True
        elif goes_on and step.opname in ("LOAD_ATTR", "LOAD_METHOD") and not step.is_jump_target:
            found[-1].append(step.argval)
        elif step.opname != "EXTENDED_ARG":
            goes_on = False
    return set(map(tuple, found)).union(*map(chains, filter(inspect.iscode, code.co_consts)))


class _Statement(NamedTuple):
    """A statement at the top of a module. Each name in an import is one."""

    node: ast.stmt | None  # None for an import.
    binds: frozenset[str]  # If empty, the statement acts when its module is imported.
    needs: list[Need]
    stands_for: Need | None = None  # What an imported name is.


class Source:
    """Reads the user's modules for the plug-in of this dotted name."""

    def __init__(self, plugin: str) -> None:
        self._plugin = plugin
        self._statements = functools.cache(self._read)

    def is_module(self, parent: str, name: str) -> bool:
        """Returns whether `parent.name` is a module, and not something that `parent` defines."""
        itself = parent, (name,)
        defined = (name in s.binds and s.stands_for != itself for s in self._statements(parent))
        return find(f"{parent}.{name}") is not None and not any(defined)

    def plugin_code(self) -> list[str]:
        """Returns the plug-in's code. A module's name stands for the subclass of ours in it."""
        parent, _, name = self._plugin.rpartition(".")
        classes = self._subclasses(self._plugin) if self.is_module(parent, name) else []
        return self.code(classes or [(parent, (name,))])

    def code(self, needs: Iterable[Need]) -> list[str]:
        """Returns a text for each module, with the statements that these needs reach."""
        texts = []
        for module, indices in self._reach(needs).items():
            used = [self._statements(module)[index] for index in sorted(indices)]
            # Imports and definitions may be moved about. The order of all else counts.
            used.sort(key=lambda s: [*s.binds] if s.stands_for or hasattr(s.node, "name") else [])
            if used:
                texts.append(ascii([outline(s.node) or (*s.binds, s.stands_for) for s in used]))
        return sorted(texts)

    def _subclasses(self, module: str) -> list[Need]:
        """Returns a module's classes, but for those that derive only from Python's or Flax's."""
        found: list[Need] = []
        for node in (statement.node for statement in self._statements(module)):
            if isinstance(node, ast.ClassDef):
                reached = self._reach((module, c) for base in node.bases for c in _reads(base))
                libraries = {m.partition(".")[0] for m in reached if not is_users(m, self._plugin)}
                if libraries - {"flax", *sys.stdlib_module_names}:
                    found.append((module, (node.name,)))
        return found

    def _reach(self, needs: Iterable[Need]) -> dict[str, set[int]]:
        """Returns the indices of the statements that are needed, by module."""
        used: dict[str, set[int]] = {}
        waiting = list(needs)
        visited = set()
        while waiting:
            module, chain = need = waiting.pop()
            if need in visited:
                continue
            visited.add(need)
            if chain != _NOTHING:
                used.setdefault(module, set())
            for index, (_, binds, more, stands_for) in enumerate(self._statements(module)):
                if stands_for:
                    waiting += more
                if stands_for and "*" in binds:
                    waiting.append((stands_for[0], chain))
                elif not binds or not chain or chain[0] in binds:
                    used.setdefault(module, set()).add(index)
                    waiting += [(stands_for[0], stands_for[1] + chain[1:])] if stands_for else more
            may_lead_on = chain[:1] not in ((), _NOTHING) and is_users(module, self._plugin)
            if may_lead_on and self.is_module(module, chain[0]):
                waiting.append((f"{module}.{chain[0]}", chain[1:]))
        return used

    def _read(self, module: str) -> list[_Statement]:
        tree = parse(module) if is_users(module, self._plugin) else None
        if tree is None:
            return []
        strip_prose(tree)
        found = []
        from_libraries = set()
        for node in tree.body:
            for name, need, imported in _imports(node, module):
                found.append(_Statement(None, frozenset([name]), [(imported, _NOTHING)], need))
                if not is_users(imported, self._plugin):
                    from_libraries.add(name)
            if isinstance(node, ast.If) and ast.unparse(node.test) in _NEVER_ON_IMPORT:
                node.body = [ast.copy_location(ast.Pass(), node)]
                if not node.orelse:
                    continue
            if not isinstance(node, ast.Import | ast.ImportFrom | ast.Pass):
                needs = [(module, () if c[:2] in _REFLECTION else c) for c in _reads(node)]
                needs += [
                    need for inner in ast.walk(node) for _, need, _ in _imports(inner, module)
                ]
                found.append(_Statement(node, _binds(node, from_libraries), needs))
        return found


def _imports(node: ast.AST, module: str) -> Iterator[tuple[str, Need, str]]:
    """Yields each name that an import binds, what it stands for, and the module that is run."""
    if isinstance(node, ast.ImportFrom):
        parent = imported_from(node, module)
        for alias in node.names:
            chain = () if alias.name == "*" else (alias.name,)
            yield alias.asname or alias.name, (parent, chain), parent
    elif isinstance(node, ast.Import):
        for alias in node.names:
            target = alias.name if alias.asname else alias.name.partition(".")[0]
            yield alias.asname or target, (target, ()), alias.name


def _reads(node: ast.stmt | ast.expr) -> set[Chain]:
    statement = ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.expr) else node
    return chains(compile(ast.Module([statement], []), "", "exec", dont_inherit=True, optimize=0))


def _binds(node: ast.stmt, from_libraries: set[str]) -> frozenset[str]:
    """Returns the names that a statement defines, or none if it may do more than that."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        # A decorator of the user's may register what it decorates, and `__getattr__` is any name.
        called = [getattr(decorator, "func", decorator) for decorator in node.decorator_list]
        is_plain = all(chain[0] in from_libraries for part in called for chain in _reads(part))
        return frozenset([node.name] if is_plain and node.name != "__getattr__" else [])
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        parts = [part for target in targets for part in ast.walk(target)]
        if not any(isinstance(part, ast.Attribute | ast.Subscript) for part in parts):
            return frozenset(part.id for part in parts if isinstance(part, ast.Name))
    return frozenset()
