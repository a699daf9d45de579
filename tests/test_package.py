"""The package as a whole: its imports, its wheel and the examples in its manual."""

import ast
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def imports(path, package):
    """The absolute names that a module of `package` imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from (".".join(filter(None, [*base, node.module, a.name])) for a in node.names)


def test_imports_run_from_modules_to_jagged_to_ops():
    for path in (ROOT / "ops").rglob("*.py"):
        for name in imports(path, ["jagged", *path.parent.relative_to(ROOT).parts]):
            assert not name.startswith("jagged") or name.startswith("jagged.ops"), (path, name)
    for path in (*ROOT.glob("jagged/*.py"), *ROOT.glob("jagged/_*/*.py")):
        for name in imports(path, [*path.parent.relative_to(ROOT).parts]):
            assert not name.startswith("jagged.modules"), (path, name)


def test_recommend_imports_only_public_names():
    for path in ROOT.glob("jagged/recommend/*.py"):
        for name in imports(path, ["jagged", "recommend"]):
            inside = name.startswith("jagged.recommend") or not name.startswith("jagged")
            assert inside or "._" not in name, (path, name)


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("jagged", "ops", "modules"):  # Without the links, as some checkouts have it
        skip = shutil.ignore_patterns("ops", "modules", "__pycache__")
        shutil.copytree(ROOT / folder, source / folder, ignore=skip)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    install = (
        "-m pip install --quiet --no-deps --no-index --no-build-isolation --no-compile --target"
    )
    subprocess.run([sys.executable, *install.split(), site, source], check=True)
    shipped = {p.relative_to(site / "jagged") for p in (site / "jagged").rglob("*") if p.is_file()}
    inside = {p.relative_to(source) for f in ("ops", "modules") for p in (source / f).rglob("*.py")}
    assert inside | {Path("py.typed")} <= shipped
    assert {path.name for path in site.iterdir() if not path.suffix} == {"bin", "jagged"}
    script = (
        "import torch, jagged, jagged.modules\n"
        "jt = jagged.JaggedTensor.from_lengths(torch.ones(3), [2, 1])\n"
        "print(jagged.__file__, jt.sum().tolist())"
    )
    env = {**os.environ, "PYTHONPATH": str(site)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=site, env=env, text=True)
    assert output == f"{site / 'jagged/__init__.py'} [2.0, 1.0]\n"
    command = [site / "bin/jagged", "recommend", ROOT / "tests/pinned/recommender.pt", "--top", "1"]
    output = subprocess.check_output([*command, "--device", "cpu"], cwd=site, env=env, text=True)
    assert [line[:2] for line in output.splitlines()] == ["us", "7,", "3,"]


@pytest.mark.compiles
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.name
)
def test_examples_in_the_manual_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"  # In a file, as tracers read a function's source.
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    runpy.run_path(str(script), run_name="__main__")


def anchors(page):
    """The names by which links reach a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_in_the_manual_lead_somewhere(page):
    prose = re.sub(r"`[^`]+`", "", page.read_text())
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
        target = page.parent / name if name else page
        assert target.is_file(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
