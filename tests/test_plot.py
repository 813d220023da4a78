"""Pictures hold what they should."""

import subprocess
import sys
from functools import partial

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxfit
from tests.fits import FITS, ROW
from tests.support import assert_close
from tests.test_contract import run, sample


@pytest.mark.parametrize(
    "row", [row for row in FITS if row.name not in ("subspace", "descent", "basis")], ids=lambda row: row.name
)
def test_each_kind_of_fit_is_drawn_over_its_rows(row):
    data, weights = sample(row)
    fit, data = run(row, data, weights)[0], [x[0] for x in data]
    ax = jaxfit.plot.fit(fit, *data, weights=np.arange(48) > 0)
    assert ax.get_legend_handles_labels()[1] == ["data", "fit"]
    assert len(ax.collections[0].get_offsets()) == 47
    if ax.name != "3d":
        curve, (band,) = np.float32(ax.lines[0].get_xydata()), ax.patches
        rows = [curve] if len(data) == 1 else curve.T
        assert fit.distances(*rows).max() < 1e-5
        widths = np.linalg.norm(band.get_xy()[: len(curve)] - curve, axis=-1)
        assert_close(widths, 1.959964 * fit.stderr_at(rows[0]), 1e-4)
    ax.figure.canvas.draw()


def test_outliers_are_marked_on_the_given_axes():
    points = np.float32([[0, 1], [1, 3], [2, 5.1], [3, 7], [1, 9], [3, 0]])
    found = jaxfit.ransac(jaxfit.fit_line, points, key=jax.random.key(0), threshold=0.2)
    _, ax = plt.subplots()
    assert jaxfit.plot.fit(found, points, ax=ax) is ax
    np.testing.assert_array_equal(ax.collections[1].get_offsets(), points[4:])


@pytest.mark.parametrize("row", [ROW["subspace"]], ids=["subspace"])
def test_what_cannot_be_drawn(row):
    (points,), weights = sample(row)
    draw = partial(jaxfit.plot.fit, weights=weights[0])
    with pytest.raises(ValueError, match="index it"):
        draw(run(row, (points,), weights), points)
    with pytest.raises(ValueError, match="confidence is 95"):
        draw(run(row, (points,), weights)[0], points[0], confidence=95)
    with pytest.raises(ValueError, match=r"shape \(48, 5\)"):
        draw(run(row, (points,), weights)[0], points[0])


def test_matplotlib_is_imported_only_on_use():
    script = "import sys, jaxfit; assert 'matplotlib' not in sys.modules; jaxfit.plot.fit"
    subprocess.run([sys.executable, "-c", script], check=True)
