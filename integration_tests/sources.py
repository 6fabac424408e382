"""The project's own source and manual, for the tests of its design."""

import ast
import functools
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOP = "fluidic_expert_fabric"
# Each list goes from the bottom up.
PACKAGES = ["fng", "pim_hbm_bypass", "pim_moe_core", TOP, "fluidic_cli"]
FOLDERS = ["_core", "_experts", "_model", "_training", "_recovery", "_checkpoints", "_hf", "_jax", "_server"]


@functools.cache
def modules():
    """The tree of every source file, by its dotted name. A package's is called `package.__init__`."""
    found = {
        ".".join(file.relative_to(source).with_suffix("").parts): ast.parse(file.read_text())
        for source in ROOT.glob("packages/*/src")
        for file in source.rglob("*.py")
    }
    assert f"{TOP}.__init__" in found
    return found


def parsed(sources):
    return {name: ast.parse(text) for name, text in sources.items()}


def folder_of(module):
    return module.rpartition(".")[0]


def imports_of(tree):
    """Each as (module, name), also those inside functions and those only for type checkers."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "A relative import would escape these tests."
            yield from ((node.module, alias.name) for alias in node.names)


def exports_of(tree):
    for node in tree.body:
        if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) == "__all__":
            return ast.literal_eval(node.value)
    return None


def pages():
    return [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")]
