"""`cleanrl bundle`: a script and the runtime modules that it needs, as one file that runs without the project."""

import ast
import re
import sys
import tomllib
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from cleanrl.runtime.errors import UsageError, require, translate_errors
from cleanrl.tools._output import write_output

PACKAGE_DIRECTORY = Path(__file__).parent.parent
DISTRIBUTION = "cleanrl-continuous"
METADATA_BLOCK = re.compile(r"(?m)^# /// script\n((?:#.*\n)+?)# ///\n")  # PEP 723
SEPARATOR = "# " + "=" * 118


@dataclass(frozen=True, order=True)
class Import:
    """One name that an import statement binds."""

    attribute: str  # empty for `import module`
    module: str
    alias: str

    @property
    def bound_name(self) -> str:
        return self.alias or self.attribute or self.module.partition(".")[0]

    @property
    def is_internal(self) -> bool:
        return self.module.partition(".")[0] == "cleanrl"

    @property
    def target(self) -> str:
        """The dotted name of the object that is bound."""
        return f"{self.module}.{self.attribute}" if self.attribute else self.module if self.alias else self.bound_name


def list_imports(node: ast.AST) -> list[Import]:
    if isinstance(node, ast.Import):
        return [Import("", name.name, name.asname or "") for name in node.names]
    if isinstance(node, ast.ImportFrom):
        return [Import(name.name, node.module or "", name.asname or "") for name in node.names]
    return []


def list_definitions(node: ast.AST) -> set[str]:
    """The names that a statement binds in its own scope, other than by importing."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, ast.Lambda | ast.comprehension):
        return set()
    return set().union(*map(list_definitions, ast.iter_child_nodes(node)))


def read_module(name: str) -> str:
    path = PACKAGE_DIRECTORY.joinpath(*name.split(".")[1:])
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    is_bundleable = (name == "cleanrl" or name.startswith("cleanrl.runtime.")) and path.is_file()
    require(is_bundleable, f"cannot bundle an import of {name}: write `from cleanrl.runtime.MODULE import NAME`")
    return path.read_text(encoding="utf-8")


def collect_modules(tree: ast.Module, sources: dict[str, str]) -> dict[str, str]:
    """Add the source of each module that `tree` needs, after the modules that it needs in turn."""
    for node in ast.walk(tree):
        for item in list_imports(node):
            if item.is_internal:
                require(item.attribute, f"cannot bundle `import {item.module}`: write `from {item.module} import NAME`")
                if item.module not in sources:
                    source = read_module(item.module)
                    collect_modules(ast.parse(source), sources)
                    sources[item.module] = source
    return sources


def rename_globals(source: str, new_names: dict[str, str]) -> str:
    tree = ast.parse(source)
    lines = [bytearray(line.encode()) for line in source.splitlines()]  # columns count UTF-8 bytes
    # In a function with a parameter of the same name, that name is local.
    local_nodes = {
        inner
        for function in ast.walk(tree)
        if isinstance(function, ast.FunctionDef | ast.Lambda)
        for inner in ast.walk(function)
        if isinstance(inner, ast.Name) and any(getattr(a, "arg", "") == inner.id for a in ast.walk(function.args))
    }
    positions = [
        (node.lineno - 1, node.col_offset, node.id)
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and node.id in new_names and node not in local_nodes
    ]
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in new_names:
            positions.append((node.lineno - 1, lines[node.lineno - 1].index(b" ") + 1, node.name))
    for line_index, column, name in sorted(positions, reverse=True):
        lines[line_index][column : column + len(name)] = new_names[name].encode()
    return b"\n".join(lines).decode()


def replace_statements(source: str, replacements: list[tuple[ast.stmt, str]]) -> str:
    lines = source.splitlines(keepends=True)
    for node, text in sorted(replacements, key=lambda replacement: -replacement[0].lineno):
        lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + text + "\n"] if text else []
    return "".join(lines)


def format_module(name: str, source: str) -> str:
    """A module's code without its imports, under a heading made from its docstring."""
    tree = ast.parse(source)
    removed = [(node, "") for node in tree.body if list_imports(node) or "__all__" in list_definitions(node)]
    code = replace_statements(source, [*removed, (tree.body[0], "")]).strip()
    heading = "\n".join(f"# {line}".rstrip() for line in f"{name}: {ast.get_docstring(tree)}".splitlines())
    return f"{SEPARATOR}\n{heading}\n{SEPARATOR}\n\n{code}\n\n\n" if code else ""


def format_imports(imports: set[Import], new_names: dict[str, str]) -> str:
    names_by_statement: dict[str, list[str]] = {}
    for item in sorted(imports, key=lambda item: (bool(item.attribute), item.module, item.attribute)):
        alias = new_names.get(item.bound_name, item.alias)
        name = (item.attribute or item.module) + (f" as {alias}" if alias else "")
        if item.attribute:
            names_by_statement.setdefault(f"from {item.module} import ", []).append(name)
        else:
            names_by_statement[f"import {name}"] = []
    return "".join(statement + ", ".join(names) + "\n" for statement, names in names_by_statement.items())


def normalize_requirement_name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def format_metadata(imports: set[Import], extra_requirements: list[str]) -> str:
    """The PEP 723 block, with the project's version constraints."""
    constraints = {normalize_requirement_name(r): r.partition(";")[0] for r in metadata.requires(DISTRIBUTION) or []}
    distributions = metadata.packages_distributions()
    packages = {item.module.partition(".")[0] for item in imports} - sys.stdlib_module_names - {"cleanrl"}
    names = {"mujoco"}.union(*(distributions.get(package, [package]) for package in packages - {"mujoco"}))
    requirements = {constraints.get(normalize_requirement_name(name), name) for name in names}
    lines = [f'requires-python = "{metadata.metadata(DISTRIBUTION)["Requires-Python"]}"', "dependencies = ["]
    lines += [f"    {requirement!r}," for requirement in sorted(requirements | set(extra_requirements), key=str.lower)]
    return "".join(f"# {line}\n" for line in ["/// script", *lines, "]", "///"])


def bundle_script(source: str) -> str:
    """The script's text, with the runtime in place of its imports of it. All share one namespace."""
    block = METADATA_BLOCK.search(source)
    extra_requirements = tomllib.loads(re.sub(r"(?m)^# ?", "", block[1])).get("dependencies", []) if block else []
    source = METADATA_BLOCK.sub("", source)
    tree = ast.parse(source)
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    internal_statements = [node for node in statements if any(item.is_internal for item in list_imports(node))]
    top_level_statements = [node for node in internal_statements if node in tree.body]
    require(top_level_statements, "the script imports nothing from cleanrl, so it needs no bundling")
    script_imports = {item for node in statements for item in list_imports(node)}
    modules = collect_modules(tree, {})
    runtime_nodes = [node for module_source in modules.values() for node in ast.parse(module_source).body]
    runtime_imports = {item for node in runtime_nodes for item in list_imports(node) if not item.is_internal}

    # Where the script uses one of the runtime's global names for something else, the runtime's is renamed.
    runtime_targets = {item.bound_name: item.target for item in runtime_imports}
    runtime_targets |= dict.fromkeys(set().union(*map(list_definitions, runtime_nodes)) - {"__all__"}, "runtime")
    script_names = list_definitions(tree)
    for item in script_imports:
        target = ("" if item.alias else "runtime") if item.is_internal else item.target
        if runtime_targets.get(item.bound_name) != target:
            script_names.add(item.bound_name)
    new_names = {name: f"runtime_{name}" for name in script_names & runtime_targets.keys()}

    replacements: list[tuple[ast.stmt, str]] = []
    for node in internal_statements:
        pairs = [(item.bound_name, new_names.get(item.attribute, item.attribute)) for item in list_imports(node)]
        assignments = "; ".join(f"{name} = {runtime_name}" for name, runtime_name in pairs if name != runtime_name)
        replacements.append((node, assignments or ("" if node in top_level_statements else "pass")))
    lines = replace_statements(source, replacements).splitlines(keepends=True)
    split_index = min(node.lineno for node in internal_statements if node in tree.body) - 1

    if "cleanrl.runtime.playground" in modules:
        script_imports.add(Import("", "mujoco_playground", ""))
    return "".join(
        [
            format_metadata(runtime_imports | script_imports, extra_requirements),
            '# The runtime comes first. Search for "The algorithm" to skip it.\n',
            "# --track also needs wandb, and --capture-video needs imageio-ffmpeg.\n",
            *lines[:split_index],
            format_imports(runtime_imports - {i for i in script_imports if i.bound_name not in new_names}, new_names),
            "\n",
            *(format_module(name, rename_globals(text, new_names)) for name, text in modules.items()),
            f"{SEPARATOR}\n# The algorithm\n{SEPARATOR}\n",
            *lines[split_index:],
        ]
    )


def main(script: Path, /, *, output: Path) -> None:
    """Write a script, edited or not, as one file that runs without this package and without the other framework.

    Args:
        script: A script's path, or the name of one of the project's, such as td3_continuous_action.
        output: The .py file to write.
    """
    script = script.expanduser()
    if not script.exists() and (PACKAGE_DIRECTORY / f"{script}.py").is_file():
        script = PACKAGE_DIRECTORY / f"{script}.py"
    if script.resolve() == output.expanduser().resolve():
        raise UsageError("--output would overwrite the script: choose another file")
    with translate_errors(f"cannot read {script} as Python", OSError, SyntaxError, ValueError):
        bundled_source = bundle_script(script.read_text(encoding="utf-8-sig"))
    with write_output(output, ".py") as temporary_path:
        temporary_path.write_text(bundled_source, encoding="utf-8")
