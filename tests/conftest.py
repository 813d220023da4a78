import gc
import pathlib

import hypothesis
import jax
import matplotlib.pyplot as plt
import pytest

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

# The modules that check the last digits, or run much, get fully optimised machine code.
OPTIMISED = {"test_line", "test_lstsq", "test_curved", "test_reference_geometry"}


@pytest.fixture(scope="session")
def data():
    """The folder of public reference data, which the repository does not hold."""
    folder = pathlib.Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the reference data is not beside the checkout")
    return folder


def group_of(item):
    """Tests that share compiled code: those of one row of the table of fits, or else of one module."""
    row = item.callspec.params.get("row") if hasattr(item, "callspec") else None
    return row.name if row else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))


def pytest_runtest_setup(item):
    jax.config.update("jax_disable_most_optimizations", group_of(item) not in OPTIMISED)


def pytest_runtest_teardown(item, nextitem):
    """Each executable holds memory maps, of which a process may have only so many."""
    plt.close("all")
    if nextitem and group_of(nextitem) != group_of(item):
        jax.clear_caches()
        gc.collect()
