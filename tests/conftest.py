import pathlib

import hypothesis
import jax
import matplotlib.pyplot as plt
import pytest

jax.config.update("jax_num_cpu_devices", 4)
# Tests run as users do, with x64 off, and stricter: no silent promotion of types or ranks.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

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


@pytest.fixture(scope="module", autouse=True)
def _release_compiled_code():
    """Each executable holds memory maps, of which a process may have only so many."""
    yield
    jax.clear_caches()
    plt.close("all")


@pytest.fixture
def quick_compilation():
    """For tests that compile much and run little. The others cover fully optimised code."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share compiled code go to one worker: those of a module, or of one fit in the contract."""
    for item in items:
        row = getattr(item, "callspec", None) and item.callspec.params.get("row")
        item.add_marker(pytest.mark.xdist_group(row.name if row else item.path.stem))
