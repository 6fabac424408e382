"""The manual has every exported name, its links lead somewhere, and it never sends a user to a stranger's package."""

import ast
import re

import pytest

from sources import ROOT, TOP, exports_of, modules, pages, parsed

pytestmark = pytest.mark.quick


def exported(trees):
    """As (module, name), from each module that has no underscore in its path."""
    for module, tree in trees.items():
        if "._" not in (module := module.removesuffix(".__init__")):
            names = exports_of(tree)
            assert names is not None, f"{module} is public, so it needs an __all__."
            yield from ((module, name) for name in names)


def code_in(text):
    return " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))


def unexplained(names):
    """A name counts on a page that also names its module."""
    codes = [re.sub(r"\bfef\b", TOP, code_in(page.read_text())) for page in pages()]
    for module, name in names:
        if not any(re.search(rf"\b{re.escape(module)}\b", code) and re.search(rf"\b{name}\b", code) for code in codes):
            yield f"{module}.{name}"


def test_every_exported_name_is_explained_or_listed():
    on_first_use = [(TOP, name) for name in exports_of(modules()[f"{TOP}._jax.__init__"])]
    assert not list(unexplained([*exported(modules()), *on_first_use]))


def test_a_new_name_is_found():
    new = parsed({"fng.local": "__all__ = ['run_job', 'summon']", "fng.fresh": "__all__ = ['moe']"})
    assert list(unexplained(exported(new))) == ["fng.local.summon", "fng.fresh.moe"]


def test_the_names_for_the_packages_above_all_exist():
    section = (ROOT / "docs/architecture.md").read_text().partition("## Names for the packages above")[2]
    rows = re.findall(r"^\| `([\w.]+)` \|(.*)\|$", section.partition("\n## ")[0], re.MULTILINE)
    listed = {(module, name) for module, names in rows for name in re.findall(r"`(\w+)`", names)}
    assert listed and listed <= set(exported(modules()))


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*pages(), ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page} links to {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors, f"{page} links to {path}#{anchor}"


def test_an_example_for_torchrun_prints_one_value_at_a_time():
    """torchrun's ranks are unbuffered, so another rank's text can land between two arguments of `print`."""
    scripts = [
        each for page in pages() for each in re.findall(r"```python\n(# torchrun.*?)```", page.read_text(), re.S)
    ]
    calls = [node for script in scripts for node in ast.walk(ast.parse(script)) if isinstance(node, ast.Call)]
    prints = [call for call in calls if ast.unparse(call.func) == "print"]
    assert prints
    assert not [ast.unparse(call) for call in prints if len(call.args) > 1 or isinstance(call.args[0], ast.Starred)]


def test_no_install_command_names_our_packages_without_a_path():
    pattern = re.compile(
        r"""(?:pip install|uv add|install=)[^\n#]*?(?<![/\w.-])(fng|pim-[a-z-]+|fluidic-expert-fabric)\b"""
    )
    assert pattern.search("pip install --upgrade 'fng[jax]'") and not pattern.search("pip install ./packages/fng")
    for file in *pages(), *ROOT.glob("packages/*/src/**/*.py"):
        assert not pattern.search(file.read_text()), file
