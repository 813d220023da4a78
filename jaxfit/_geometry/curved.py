"""What the curved shapes share. Each supplies a closed-form start, a distance, and its public fields."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._fit import unwrapped
from jaxfit._geometry.shape import Surface
from jaxfit._interface.status import Status, flag, has_values
from jaxfit._iterative.derivative import vary, vary_at
from jaxfit._iterative.fit import Iterated, iterated_fields
from jaxfit._iterative.marquardt import Minimum, Settings, minimise
from jaxfit._iterative.objective import Objective
from jaxfit._kernel import POINTS, WEIGHTS, Argument, Kernel, staged
from jaxfit._moments.axes import Axes, find_axes, vary_axes
from jaxfit._moments.centre import Summed, summed
from jaxfit._moments.gram import weighted_sums
from jaxfit._moments.table import Table
from jaxfit._numerics.batches import expand
from jaxfit._numerics.derivatives import known
from jaxfit._numerics.loops import per_fit

METHODS = ("geometric", "algebraic")
_STEPS = 300


class Curved(Iterated, Surface):
    """A curved shape. Residuals are positive outside it."""

    def _slopes(self, point: Array) -> Array:
        """Of a point's residual, in the parameters of `covariance()`."""
        raise NotImplementedError

    def _leverage(self, point: Array) -> Array:
        return ((self._slopes(point) @ self._root) ** 2).sum()


class Start(NamedTuple):
    """Parameters, and the chart in which they describe a shape. Lengths are those of `Axes.offset`."""

    params: Array
    chart: Any
    status: Array


class Cloud(NamedTuple):
    """A batch of point sets, and a lifting of them in which the shape is a plane."""

    table: Table
    axes: Axes
    lifted: Axes | None


class _Solved(NamedTuple):
    axes: Axes
    """The frame of the chart."""
    moving: Axes
    """The same, with all its derivatives."""
    lifted: Axes | None
    chart: Any
    found: Minimum


class Family:
    """One kind of shape. Methods but `start` are written for one fit, and see points as `Axes.offset`."""

    result: ClassVar[type[Curved]]

    def lifted_axes(self, cloud: Cloud) -> Axes | None:
        return None

    def start(self, cloud: Cloud) -> Start:
        """For each set, its closed-form fit, or else candidates on a leading axis."""
        raise NotImplementedError

    def from_result(self, axes: Axes, fit: Any) -> tuple[Array, Any]:
        """The parameters and the chart of an earlier result."""
        raise NotImplementedError

    def distance(self, params: Array, chart: Any, point: Array) -> Array:
        """Signed."""
        raise NotImplementedError

    def describe(
        self, params: Array, chart: Any, axes: Axes, centroid: Array
    ) -> tuple[Array, dict[str, Any]]:
        """The parameters of `covariance()`, and the fields."""
        raise NotImplementedError

    def is_unbounded(self, params: Array, chart: Any, axes: Axes) -> Array:
        """Whether the data cannot tell the shape from its limit at infinite size."""
        raise NotImplementedError

    def kernel(self) -> Kernel:
        return staged(
            self._solve,
            self._vary,
            self._fit,
            POINTS,
            WEIGHTS,
            Argument("start", 0, is_data=False),
            method="algebraic",
        )

    def _solve(self, points: Array, weights: Array | None, given: Any, method: str) -> _Solved:
        table = Table(points, weights)
        cloud = Cloud(table, find_axes(summed(table), table), None)
        if given is not None and method == "geometric":
            params, chart = per_fit(self.from_result, table.rank, cloud.axes, given._opened())
            start = Start(params, chart, flag(cloud.axes.status, ~has_values(given.status), Status.INVALID))
        else:
            cloud = cloud._replace(lifted=self.lifted_axes(cloud))
            start = self.start(cloud)
        if cloud.lifted is not None and method == "geometric":
            start = start._replace(params=per_fit(_nudged, table.rank, start.params, cloud.lifted))
        found, chart = self._descend(cloud, start, _STEPS if method == "geometric" else 0)
        return _Solved(cloud.axes, cloud.axes, cloud.lifted, chart, found)

    def _descend(self, cloud: Cloud, start: Start, steps: int) -> tuple[Minimum, Any]:
        has_candidates = start.status.ndim > cloud.table.rank
        cloud = jax.tree.map(lambda x: x[None], cloud) if has_candidates else cloud
        settings = Settings(steps, cloud.table.data.dtype == np.float64, damping=1e-6, reach=1.0)
        found = minimise(self._objective(cloud, start.chart, start.status), start.params, settings)

        def judged(found: Minimum, start: Start, axes: Axes) -> Array:
            status = jnp.where(has_values(found.status) & (steps == 0), start.status, found.status)
            status = flag(status, self.is_unbounded(found.params, start.chart, axes), Status.NOT_CONVERGED)
            is_few = (start.status == Status.DEGENERATE.value) | (axes.rows < len(start.params))
            return jnp.where(is_few & has_values(status), jnp.int32(Status.DEGENERATE), status)

        found = found._replace(status=per_fit(judged, start.status.ndim, found, start, cloud.axes))
        if not has_candidates:
            return found, start.chart
        best = jnp.argmin(jnp.where(has_values(found.status), found.cost, jnp.inf), 0, keepdims=True)
        return jax.tree.map(lambda x: jnp.take_along_axis(x, expand(best, x), 0)[0], (found, start.chart))

    def _vary(
        self, solved: _Solved, points: Array, weights: Array | None, given: Any, method: str
    ) -> _Solved:
        # The answer does not depend on the frame or the chart, so they stay fixed.
        cloud = Cloud(Table(points, weights), solved.axes, None)
        found = vary(solved.found, self._objective(cloud, solved.chart, solved.found.status))
        return solved._replace(moving=vary_axes(solved.axes, cloud.table), found=found)

    def _fit(self, solved: _Solved, *_: Any, **__: Any) -> Curved:
        def one(axes: Axes, moving: Axes, chart: Any, found: Minimum) -> Curved:
            jacobian, fields = jax.jacfwd(self.describe, has_aux=True)(found.params, chart, axes, moving.mean)
            return self.result(
                **fields, **iterated_fields(found, moving.weight, axes.rows, axes.unit, jacobian)
            )

        return per_fit(one, solved.found.status.ndim, solved.axes, solved.moving, solved.chart, solved.found)

    def _objective(self, cloud: Cloud, chart: Any, status: Array) -> Objective:
        def error(params: Array, shared: tuple, point: Array) -> tuple[Array, Array]:
            chart, origin, inverse = shared
            return self.distance(params, chart, point * inverse - origin), jnp.zeros(())

        inverse = 1 / cloud.axes.unit
        shared = chart, cloud.axes.mean * inverse[..., None], inverse
        return Objective(cloud.table.data, cloud.table.weights, shared, cloud.axes.weight, status, error)


class Lifting(Family):
    """Shapes whose algebraic fit, Taubin's, is the orthogonal plane through lifted points."""

    def lift(self, axes: Axes, z: Array) -> Array:
        """Coordinates whose mean is zero."""
        raise NotImplementedError

    def from_plane(self, axes: Axes, lifted: Axes) -> Start:
        raise NotImplementedError

    def lifted_axes(self, cloud: Cloud) -> Axes:
        lifted = self._lifted(cloud).weighed_against(cloud.axes.weight)
        origin = jnp.zeros((1,) * lifted.rank + (lifted.width,))
        axes = find_axes(Summed(weighted_sums(lifted), origin), lifted)
        return axes._replace(weight=cloud.axes.weight, status=cloud.axes.status)

    def start(self, cloud: Cloud) -> Start:
        return per_fit(self.from_plane, cloud.table.rank, cloud.axes, cloud.lifted)

    def _lifted(self, cloud: Cloud) -> Table:
        return cloud.table.map(lambda axes, point: self.lift(axes, axes.offset(point)), cloud.axes)

    def _vary(
        self, solved: _Solved, points: Array, weights: Array | None, given: Any, method: str
    ) -> _Solved:
        if method == "geometric" or solved.lifted is None:
            return super()._vary(solved, points, weights, given, method)
        table, found = Table(points, weights), solved.found
        cloud = Cloud(table, vary_axes(solved.axes, table), None)
        start = self.start(cloud._replace(lifted=vary_axes(solved.lifted, self._lifted(cloud))))
        params, chart = jax.tree.map(known, (found.params, solved.chart), start[:2])
        found = vary_at(found._replace(params=params), self._objective(cloud, chart, found.status))
        return _Solved(cloud.axes, cloud.axes, None, chart, found)


def _nudged(params: Array, lifted: Axes) -> Array:
    """Symmetric points can put the algebraic fit on a saddle. Move it by far less than its own error."""
    return params + 1e-3 * jnp.sqrt(lifted.variances[-1]) * lifted.unit * np.cos(np.arange(len(params)))


def as_start(start: Any, result: type[Curved], dimension: int, method: str = "geometric") -> Any:
    """An earlier result from which to descend."""
    if start is None:
        return None
    start = unwrapped(start)
    if not isinstance(start, result):
        raise TypeError(
            f"start is {type(start).__name__}, but must be a {result.__name__} from an earlier fit"
        )
    if start._dimension() != dimension or method != "geometric":
        raise ValueError(
            f"start must be a shape in {dimension} dimensions, and only the geometric method takes one"
        )
    return start


def plane_normal(axes: Axes, lifted: Axes) -> tuple[Array, Array]:
    """The normal of the lifted points, and `DEGENERATE` if the rounding of the points could turn it."""
    blur = lifted.blur + 4 * lax.stop_gradient(axes.blur.min()) / lifted.unit
    frame, _, status = lifted._replace(blur=blur).split(len(lifted.mean) - 1)
    return frame[-1], flag(axes.status, status > Status.OK.value, Status.DEGENERATE)


def spread(axes: Axes) -> Array:
    """The covariance of the offsets, in the points' own coordinates."""
    return axes.frame.T @ axes.covariance @ axes.frame
