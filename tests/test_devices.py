"""Fits on four devices, and in two processes."""

import math
import pathlib
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jaxfit
from tests.fits import FITS, ROW
from tests.support import assert_close, cloud
from tests.test_contract import run, sample

DIFFERENTIATED = "line", "lstsq", "curve"
FAMILIES = *DIFFERENTIATED, "subspace", "polynomial", "cylinder", "york", "align"
COLLECTIVE = r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("


def mesh(kind=AxisType.Explicit):
    return jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))


def put(tree, *spec, kind=AxisType.Explicit):
    return jax.device_put(tree, NamedSharding(mesh(kind), jax.P(*spec)))


def largest_message(compiled):
    """The size of the largest array that devices exchange."""
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(re.findall(COLLECTIVE, compiled.as_text())))
    return max((math.prod(int(n) for n in shape.split(",") if n) for shape in shapes), default=0)


def value_and_gradient(fit):
    def run(data, weights):
        mse, pull = jax.vjp(lambda data, weights: fit(*data, weights=weights).mse, data, weights)
        return mse, pull(mse)

    return jax.jit(run)


@pytest.mark.parametrize("row", [row for row in FITS if row.name in FAMILIES], ids=lambda row: row.name)
def test_each_family_on_a_mesh_that_splits_the_batch_and_the_rows(row):
    fit, args = run(row, *sample(row)), jax.tree.map(lambda x: x[:4].repeat(40, 1), sample(row))
    expected = np.asarray(fit.mse)[:4]
    square = jax.make_mesh((2, 2), ("fits", "rows"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    sharded = jax.device_put(args, NamedSharding(square, jax.P("fits", "rows")))
    value = jax.jit(lambda data, w: row.fit(*data, weights=w).mse)
    compiled = (
        (value_and_gradient(row.fit) if row.name in DIFFERENTIATED else value).lower(*sharded).compile()
    )
    assert 0 < largest_message(compiled) < (250 if row.name == "cylinder" else 100)  # It has four candidates.
    if row.name not in DIFFERENTIATED:
        return assert_close(compiled(*sharded), expected, 1e-6)
    # The derivative of mse in a weight is that row's squared distance less the mean, over the total weight.
    mse, (_, in_weights) = compiled(*sharded)
    mean, squares = expected[:, None], np.square(fit.distances(*sample(row)[0]))[:4].repeat(40, 1)
    assert_close(
        (mse, in_weights), (expected, mean * (squares - mean) / args[1].sum(-1, keepdims=True)), 1e-6
    )


@pytest.mark.parametrize(
    ("row", "kind"),
    [(ROW["plane"], AxisType.Explicit), (ROW["line"], AxisType.Auto)],
    ids=["explicit", "auto"],
)
def test_a_split_batch_needs_no_communication(row, kind):
    sharded = put(jax.tree.map(lambda x: x.repeat(40, 0), sample(row)), "x", kind=kind)
    compiled = value_and_gradient(row.fit).lower(*sharded).compile()
    assert largest_message(compiled) == 0
    assert_close(compiled(*sharded)[0], np.repeat(run(row, *sample(row)).mse, 40), 1e-7)


POINTS = cloud(np.random.default_rng(0), (4, 400), (2, 0.1), offset=100).astype(np.float32)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
@pytest.mark.parametrize("spec", [("x",), (None, "x")], ids=["batch", "rows"])
def test_plain_calls_and_methods_leave_the_points_where_they_are(spec, kind):
    points, expected = put(POINTS, *spec, kind=kind), jaxfit.fit_line(POINTS)
    fit = jaxfit.fit_line(points)
    assert fit.r.sharding.is_fully_replicated == (spec != ("x",))
    assert_close((fit.r, fit.residuals(points)), (expected.r, expected.residuals(POINTS)), 1e-7)


def test_vmap_over_a_split_axis():
    compiled = jax.jit(jax.vmap(jaxfit.fit_line)).lower(put(POINTS, "x")).compile()
    assert largest_message(compiled) == 0
    assert_close(compiled(put(POINTS, "x")).r, jaxfit.fit_line(POINTS).r, 1e-7)


def test_moments_merge_across_devices():
    whole = jaxfit.moments(POINTS.reshape(-1, 2))
    assert_close(jaxfit.moments(put(POINTS, "x")).sum().covariance, whole.covariance, 1e-7)
    options = {"groups": np.arange(400) % 3, "num_groups": 3}
    grouped = jaxfit.grouped_moments(put(POINTS, None, "x"), **options)
    assert_close(grouped.covariance, jaxfit.grouped_moments(POINTS, **options).covariance, 1e-7)
    rolling = jaxfit.rolling_moments(put(POINTS, "x"), window=5).filled(0)
    assert_close(rolling.covariance, jaxfit.rolling_moments(POINTS, window=5).filled(0).covariance, 1e-7)


def test_inside_a_callers_own_shard_map():
    def mse(points, weights):
        return jaxfit.fit_line(points, weights).mse

    def gradients(fn):
        return jax.jit(jax.grad(lambda *args: fn(*args).sum(), (0, 1)))

    mapped = jax.shard_map(
        mse, mesh=mesh(AxisType.Auto), in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x")
    )
    weights = np.linspace(1, 2, 400, dtype=np.float32)
    assert_close(gradients(mapped)(POINTS, weights), gradients(mse)(POINTS, weights), 1e-6)


def test_two_processes_each_hold_half_of_the_rows():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.one_of_two", address]
    root = pathlib.Path(__file__).parents[1]
    with (
        subprocess.Popen([*command, "0"], cwd=root, stdout=subprocess.PIPE, text=True) as first,
        subprocess.Popen([*command, "1"], cwd=root, stdout=subprocess.PIPE, text=True) as second,
    ):
        try:
            outputs = [process.communicate(timeout=180)[0] for process in (first, second)]
        finally:
            first.kill()
            second.kill()
    assert (first.returncode, second.returncode) == (0, 0)
    assert all("agreed" in out for out in outputs)


def test_a_wrapper_on_a_split_batch():
    def slopes(points):
        return jaxfit.ransac(jaxfit.fit_line, points, key=jax.random.key(0), threshold=9).fit.slope

    compiled = jax.jit(slopes).lower(put(POINTS, "x")).compile()
    assert largest_message(compiled) == 0
    assert_close(compiled(put(POINTS, "x")), jaxfit.fit_line(POINTS).slope, 1e-7)
