"""Every public name has a docstring whose examples run, and the modules use no other names."""

import doctest
import inspect
import pkgutil
import re
import sys
import tomllib

import pytest
import torch

import jagged
import jagged.modules
import jagged.recommend
from jagged import JaggedTensor, ops
from test_package import ROOT, imports


def public(package):
    """Each name of a package's `__all__`, and the members of its classes and public modules."""
    for name in package.__all__:
        value, path = getattr(package, name), f"{package.__name__}.{name}"
        if inspect.ismodule(value):
            yield from public(value)
        elif callable(value):
            yield path, value
        if inspect.isclass(value):
            ours = [kind for kind in value.__mro__ if kind.__module__.startswith("jagged")]
            for member in sorted({member for kind in ours for member in vars(kind)}):
                found = getattr(value, member)
                if member in ("__call__", "__getitem__") or not member.startswith("_"):
                    if inspect.isfunction(found) or isinstance(found, property):
                        yield f"{path}.{member}", found


PUBLIC = dict([*public(jagged), *public(jagged.modules), *public(jagged.recommend)])
EXAMPLES = [name for name, value in PUBLIC.items() if ">>>" in (value.__doc__ or "")]


def test_every_public_name_has_a_docstring():
    lacking = [name for name, value in PUBLIC.items() if not inspect.getdoc(value)]
    assert not [name for name in lacking if not name.endswith(".reset_parameters")]


@pytest.mark.compiles
@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_in_docstrings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"torch": torch, "jagged": jagged, "JaggedTensor": JaggedTensor, "ops": ops}
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, scope, name, None, None)
    report = []
    results = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert results.attempted and not results.failed, "".join(report)


def is_public(name):
    if "._" in name:
        return False
    owner, _, last = name.rpartition(".")
    found = pkgutil.resolve_name(name)
    return inspect.ismodule(found) or last in pkgutil.resolve_name(owner).__all__


def test_modules_import_only_public_names():
    ours = [
        (path.name, name)
        for path in sorted((ROOT / "modules").rglob("*.py"))
        for name in imports(path, ["jagged", *path.parent.relative_to(ROOT).parts])
        if name.partition(".")[0] == "jagged" and not name.startswith("jagged.modules.")
    ]
    assert ours and not [(file, name) for file, name in ours if not is_public(name)]


def test_modules_need_only_the_declared_dependencies():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    used = {
        name.partition(".")[0]
        for path in (ROOT / "modules").rglob("*.py")
        for name in imports(path, ["jagged", "modules"])
    }
    assert used - {"jagged", *sys.stdlib_module_names} <= {re.split(r"\W", x)[0] for x in declared}
