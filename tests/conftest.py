import gc
import os
import pathlib

import hypothesis
import jax
import matplotlib.pyplot as plt
import pytest

FLAGS = os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_flags_reset=true"
jax.config.update("jax_num_cpu_devices", 4)
# Tests run as users do, with x64 off, and stricter: no silent promotion of types or ranks.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Nearly all of their time goes to tracing and compiling, which these speed up.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000)
plt.switch_backend("agg")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of public reference data, which the repository does not hold."""
    folder = pathlib.Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the reference data is not beside the checkout")
    return folder


@pytest.fixture
def as_users_run(monkeypatch, tmp_path):
    """In an empty folder, with JAX's usual promotion."""
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def group_of(item):
    """Tests that share compiled code: those of one row of the table of fits, or else of one module."""
    row = item.callspec.params.get("row") if hasattr(item, "callspec") else None
    return row.name if row else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))


def pytest_runtest_setup(item):
    """Machine code is made the quickest way, unless the test is marked `optimised`."""
    mark = item.get_closest_marker("optimised")
    is_quick = mark is None or mark.args == (False,)
    jax.config.update("jax_disable_most_optimizations", is_quick)
    if jax.__version_info__ < (0, 11):
        os.environ["XLA_FLAGS"] = f"{FLAGS} --xla_cpu_use_fusion_emitters={str(not is_quick).lower()}"


def pytest_runtest_teardown(item, nextitem):
    """Each executable holds memory maps, of which a process may have only so many."""
    plt.close("all")
    if nextitem and group_of(nextitem) != group_of(item):
        jax.clear_caches()
        gc.collect()
