"""The shape of the source. `scripts/check` holds the order of its layers."""

import importlib
import tomllib

from tests.support.requirements import ROOT

PACKAGE = ROOT / "greenroom"
FILES = sorted(
    {path.relative_to(ROOT) for name in ("flows", "blocks") for path in (ROOT / name).rglob("*.py")}
    | {path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")}
)


def test_there_are_few_layers_and_modules_and_no_loose_one():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    assert len(contracts[0]["layers"]) <= 13
    assert len([path for path in FILES if path.stem != "__init__"]) <= 300
    assert {path.stem for path in PACKAGE.glob("*.py")} == {"__init__", "__main__", "errors"}


def test_every_module_imports():
    """Also those whose own tests need a server. Alembic and `python -m` run the ones that are left out."""
    modules = [path for path in FILES if path.stem != "__main__" and "migrations" not in path.parts]
    names = [
        ".".join(["greenroom", *path.with_suffix("").parts]).removesuffix(".__init__") for path in modules
    ]
    assert [name for name in names if not importlib.import_module(name).__doc__] == []
