"""Imports point only down, and nothing tells a user to fetch our packages by name, which a stranger may own."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["fng", "pim_hbm_bypass", "pim_moe_core", "fluidic_expert_fabric", "fluidic_cli"]


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", LAYERS[:-1])
def test_a_package_imports_none_above_it_and_no_private_name_of_one_below(package):
    (folder,) = ROOT.glob(f"packages/*/src/{package}")
    below, above = LAYERS[: LAYERS.index(package)], LAYERS[LAYERS.index(package) + 1 :]
    # `python -m fluidic_expert_fabric` only starts the command.
    files = [file for file in folder.rglob("*.py") if file.name != "__main__.py"]
    assert files
    for file in files:
        for name in imports_of(file):
            top = name.partition(".")[0]
            assert top not in above and not (top in below and "._" in name), f"{file} imports {name}"


def test_no_install_command_names_our_packages_without_a_path():
    pattern = re.compile(
        r"""(?:pip install|uv add|install=)[^\n#]*?(?<![/\w.-])(fng|pim-[a-z-]+|fluidic-expert-fabric)\b"""
    )
    assert pattern.search("pip install --upgrade 'fng[jax]'") and not pattern.search("pip install ./packages/fng")
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")]
    for file in *files, *ROOT.glob("packages/*/src/**/*.py"):
        assert not pattern.search(file.read_text()), file
