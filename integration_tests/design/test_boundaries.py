"""What a folder keeps to itself: its objects' private attributes, and how an expert's weights are stored."""

import ast
import re
from collections import defaultdict

import pytest

from sources import FOLDERS, PACKAGES, TOP, folder_of, modules, parsed

pytestmark = pytest.mark.quick

# How transformers names the experts' weights, and the flags that give their layout.
LAYOUT = re.compile(r"(gate_up|up|down)_proj|_scale_inv|is_transposed|is_concatenated|has_bias|post_expert_norm")
KNOW_THE_LAYOUT = {
    *(f"{TOP}._experts.{name}" for name in ("_store", "_fp8")),
    *(f"{TOP}._checkpoints.{name}" for name in ("_published", "_layouts", "_gguf._tensors")),
}


def is_private(name):
    return isinstance(name, str) and name.startswith("_") and not name.startswith("__")


def is_own(node):
    return ast.unparse(node) in ("self", "cls") or ast.unparse(node).startswith("super(")


def defined_in(tree):
    """The private attributes of its classes."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_own(node.value):
            yield node.attr
        for part in node.body if isinstance(node, ast.ClassDef) else ():
            yield getattr(part, "name", None)
            targets = getattr(part, "targets", None) or [getattr(part, "target", None)]
            yield from (getattr(target, "id", None) for target in targets)


def used_in(tree):
    """The attributes that it takes from any object but `self`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not is_own(node.value):
            yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            yield getattr(node.args[1], "value", None)
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value).startswith("vars("):
            yield getattr(node.slice, "value", None)


def height_of(folder):
    package, *inner = folder.split(".")
    return PACKAGES.index(package), FOLDERS.index(inner[0]) if package == TOP and inner else len(inner)


def reaches_into_other_folders(trees):
    """It goes by names, not types. So a name that a lower folder defines too may be used only on `self`."""
    folders = defaultdict(set)
    for module, tree in trees.items():
        for name in filter(is_private, defined_in(tree)):
            folders[name].add(folder_of(module))
    for module, tree in trees.items():
        for name in sorted(set(filter(is_private, used_in(tree)))):
            others = folders[name] - {own := folder_of(module)}
            if own in folders[name]:
                others = {each for each in others if height_of(each) <= height_of(own)}
            if others:
                yield f"{module} uses {name}, which is private to {' and '.join(sorted(others))}"


def modules_that_know_the_layout(trees):
    return {module for module, tree in trees.items() if LAYOUT.search(ast.unparse(tree))}


def test_no_private_attribute_is_used_outside_its_folder():
    assert not list(reaches_into_other_folders(modules()))


@pytest.mark.parametrize(
    "line",
    [
        "fabric._table.held",
        "fabric_of(model)._table = None",
        "getattr(fabric, '_table')",
        "vars(fabric)['_table']",
        "self._fabric.exchange._reroute()",
        "class Own:\n def __init__(self, fabric):\n  self._table = fabric._table",
    ],
)
def test_a_use_from_another_folder_is_found(line):
    (found,) = reaches_into_other_folders(modules() | parsed({f"{TOP}._hf._new": line}))
    assert found.startswith(f"{TOP}._hf._new uses _")


def test_only_the_store_and_the_readers_know_how_experts_are_named_and_laid_out():
    assert modules_that_know_the_layout(modules()) == KNOW_THE_LAYOUT
