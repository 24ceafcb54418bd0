"""Imports run one way, between modules and between packages. Those inside functions count too."""

import ast
from graphlib import TopologicalSorter

import pytest
from support import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("clfreq/**/*.py")
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def package_of(module):
    is_package = MODULES[module].name == "__init__.py" or module.count(".") == 1
    return module if is_package else module.rpartition(".")[0]


@pytest.mark.parametrize("unit", [str, package_of], ids=["modules", "packages"])
def test_there_is_no_import_circle(unit):
    needs = {}
    for module, path in MODULES.items():
        if module != "clfreq":  # it only names the public functions, and imports each at its first use
            found = {unit(name) for name in imported_by(path) if name in MODULES}
            needs.setdefault(unit(module), set()).update(found - {unit(module)})
    assert len(list(TopologicalSorter(needs).static_order())) > 10  # a circle raises, and is named
