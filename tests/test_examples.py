"""The demonstration and the examples run, and find what they should."""

import pathlib
import re
import runpy
import sys

import numpy as np
import pytest

ROOT = pathlib.Path(__file__).parents[1]


@pytest.fixture
def run(monkeypatch, capsys, as_users_run):
    """Run a script, and return what it printed."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def numbers(pattern, text):
    return np.array(re.findall(pattern.replace("#", r" *(-?[\d.]+(?:e[-+]\d+)?)"), text), float)


def test_the_demonstration(run):
    out = run("jaxfit/__main__.py")
    np.testing.assert_allclose(numbers("y = # x", out), [-0.546], atol=5e-4)  # Pearson's own slope.
    assert numbers("gap of #", out) < 1e-20
    assert "fits per second" in out


def test_walls_of_a_simulated_room(run):
    r, error = numbers(r"r = # \+- # m", run("examples/walls.py")).T
    assert (np.abs(np.abs(r) - [2, 4, 3]) < 4 * error).all()


def test_walls_of_a_real_scan(run, data):
    errors = numbers(r"\+- # m", run("examples/walls.py", data / "scans" / "intel-first100.flaser.txt"))
    assert len(errors) >= 2
    assert np.median(errors) < 0.05


def test_helices_in_generated_sequences(run):
    out = run("examples/helix.py")
    assert "generated" in out
    assert numbers("rank is #", out) == 20
    assert numbers("AUC #", out) > 0.7


def test_helices_in_real_proteins(run, data):
    files = [data / "protein_ss" / f"protein-secondary-structure.{part}" for part in ("train", "test")]
    out = run("examples/helix.py", *files)
    assert "17661 rows" in out
    assert "rank is 20" in out
    assert "rss 2999.2006, held-out AUC 0.7042" in out


def test_streaming_a_mapped_file(run):
    np.testing.assert_allclose(
        numbers("offset #, rms #", run("examples/stream.py"))[0], np.array([100, 0.01]) / 1.25**0.5, rtol=2e-3
    )


def test_spots_are_localised_as_well_as_their_errors_say(run):
    count, error, expected = numbers(
        r"# spots, with an error of # pixels \(# expected", run("examples/spots.py")
    )[0]
    assert count == 81
    assert abs(error / expected - 1) < 0.2
    assert pathlib.Path("spots.png").exists()


@pytest.mark.optimised
def test_learned_weights_beat_the_unweighted_fit(run):
    unweighted, learned = numbers("error of # degrees", run("examples/clutter.py"))
    assert learned < unweighted / 10
    assert pathlib.Path("clutter.png").exists()


def test_every_optimiser_reaches_the_minimum(run):
    least, *found = numbers("= #", run("examples/optimisers.py"))
    np.testing.assert_allclose(found, [least] * 3, rtol=1e-4)
    assert pathlib.Path("optimisers.png").exists()


@pytest.mark.optimised
def test_a_table_and_a_mug(run):
    """In the real scan if it is at hand, and otherwise in the simulated scene."""
    scan = ROOT.parent / "shared" / "data" / "scans" / "table_scene_mug_every4th.xyz"
    radius, tilt = numbers("radius # mm, # degrees", run("examples/scene.py", *[scan] * scan.exists()))[0]
    assert abs(radius - (39 if scan.exists() else 40)) < 1
    assert tilt < 1
    assert pathlib.Path("scene.png").exists()
