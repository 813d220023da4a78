"""Every example in the docstrings, the README and the docs runs."""

import doctest
import importlib
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfit

pytestmark = pytest.mark.usefixtures("as_users_run")

ROOT = pathlib.Path(__file__).parents[1]
MODULES = [path for path in sorted(ROOT.glob("jaxfit/**/*.py")) if ">>>" in path.read_text()]
PAGES = [
    path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in path.read_text()
]


@pytest.mark.parametrize("path", MODULES, ids=lambda path: path.stem)
def test_docstrings(path):
    module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    names = {"jax": jax, "jaxfit": jaxfit, "jnp": jnp, "np": np, "optax": optax}
    failed, attempted = doctest.testmod(module, globs=names)
    assert attempted
    assert not failed


@pytest.mark.parametrize(
    "path", [pytest.param(p, id=p.stem, marks=pytest.mark.optimised(p.stem == "README")) for p in PAGES]
)
def test_pages(path):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL):
        exec(compile(block, path.name, "exec"), names)
