"""Imports point one way: between the packages, between the top one's folders, and between fng's C++ folders."""

import graphlib
import os
import re

import pytest

from sources import FOLDERS, PACKAGES, ROOT, TOP, exports_of, folder_of, imports_of, modules, parsed

pytestmark = pytest.mark.quick

# From the bottom up.
NATIVE_FOLDERS = ["transports", "grid", "exchange", "engine", "xla"]


def faults_between_packages(trees):
    for module, tree in trees.items():
        ours = PACKAGES.index(module.partition(".")[0])
        for source, name in imports_of(tree):
            package = source.partition(".")[0]
            # `python -m fluidic_expert_fabric` only starts the command.
            if package not in PACKAGES or PACKAGES.index(package) == ours or module == f"{TOP}.__main__":
                continue
            if PACKAGES.index(package) > ours:
                yield f"{module} imports {source}, which is above it"
            elif "._" in f"{source}.{name}" or not is_exported(trees, source, name):
                yield f"{module} imports {source}.{name}, which is private"


def is_exported(trees, source, name):
    if name is None or {f"{source}.{name}", f"{source}.{name}.__init__"} & trees.keys():
        return True
    return name in (exports_of(trees.get(source) or trees[f"{source}.__init__"]) or ())


def faults_between_folders(trees):
    def folder(module):
        return module.split(".")[1] if module.count(".") > 1 or f"{module}.__init__" in trees else None

    for module, tree in trees.items():
        if not module.startswith(f"{TOP}."):
            continue
        if (ours := folder(module)) not in (*FOLDERS, None):
            yield f"{ours} is not in the list of folders"
            continue
        for source, _ in imports_of(tree):
            if source == TOP and ours:
                yield f"{module} imports the whole package, which is above it"
            if not source.startswith(f"{TOP}.") or (theirs := folder(source)) == ours:
                continue
            if theirs not in FOLDERS or (ours and FOLDERS.index(theirs) > FOLDERS.index(ours)):
                yield f"{module} imports {source}, which is above it"
            elif source != f"{TOP}.{theirs}":
                yield f"{module} imports {source}, and not its folder"


def cycle_in(trees):
    def file_of(source, name):
        found = f"{source}.{name}", f"{source}.{name}.__init__", source, f"{source}.__init__"
        return None if name == "_native" else next((each for each in found if each in trees), None)

    graph = {module: {file_of(*each) for each in imports_of(tree)} - {None} for module, tree in trees.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def faults_between_native_folders(texts):
    """The files at the top are shared by all, but for the bindings, which are above all."""
    order = ["", *NATIVE_FOLDERS]
    for path, text in texts.items():
        for header in re.findall(r'#include "(?!xla/ffi)(.*)"', text) if path != "bindings.cpp" else ():
            target = os.path.normpath(os.path.join(os.path.dirname(path), header))
            if order.index(os.path.dirname(target)) > order.index(os.path.dirname(path)):
                yield f"{path} includes {target}, which is above it"


def test_a_package_imports_only_exported_names_of_those_below_it():
    assert not list(faults_between_packages(modules()))


def test_a_folder_of_the_top_package_imports_only_the_folders_below_it():
    assert not list(faults_between_folders(modules()))


def test_no_files_import_each_other():
    assert not cycle_in(modules())


def test_no_native_folder_includes_one_above_it():
    source = ROOT / "packages/fng/csrc"
    texts = {str(file.relative_to(source)): file.read_text() for file in source.rglob("*.*")}
    assert {os.path.dirname(path) for path in texts} == {"", *NATIVE_FOLDERS}
    assert not list(faults_between_native_folders(texts))
    assert list(faults_between_native_folders({"grid/grid.h": '#include "../exchange/exchange.h"'}))


@pytest.mark.parametrize(
    ("check", "module", "line", "fault"),
    [
        (faults_between_packages, "fng._grid", "import pim_moe_core", "above it"),
        (faults_between_packages, "fluidic_cli._plan", f"from {TOP}._core import Fabric", "private"),
        (faults_between_packages, "pim_moe_core._paths", "from fng.local import store_variable", "private"),
        (faults_between_folders, f"{TOP}._core._new", f"def f():\n from {TOP}._model import patch", "above it"),
        (faults_between_folders, f"{TOP}._core._new", f"import {TOP}", "above it"),
        (faults_between_folders, f"{TOP}._hf._new", f"from {TOP}.tooling import model_sizes", "above it"),
        (faults_between_folders, f"{TOP}._hf._new", f"from {TOP}._core._table import Table", "not its folder"),
        (faults_between_folders, f"{TOP}._new._new", "", "not in the list"),
    ],
)
def test_a_wrong_import_is_found(check, module, line, fault):
    (found,) = check(modules() | parsed({module: line}))
    assert fault in found


def test_a_cycle_is_found_also_if_only_a_type_checker_would_follow_it():
    table = f"{TOP}._core._table"
    cycle = cycle_in(modules() | parsed({table: f"if TYPE_CHECKING:\n from {TOP}._core._fabric import Fabric"}))
    assert table in cycle and {folder_of(each) for each in cycle} == {f"{TOP}._core"}
