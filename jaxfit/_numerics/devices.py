"""Run a batched function on the shard that each device holds."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import jaxpr_as_fun
from jax.sharding import AxisType, PartitionSpec

from jaxfit._numerics.batches import batch_shape
from jaxfit._numerics.rules import Function
from jaxfit._numerics.seal import wide

_ROW_AXES = jax.make_user_context(default_value=None)


def rows_are_sharded() -> bool:
    """Whether the function that is being traced sees only some of the rows."""
    return _ROW_AXES.value is not None


def across_devices(collective: Function, tree: Any) -> Any:
    """Finish a reduction over rows with `lax.psum` or its like, if other devices hold some of them."""
    return collective(tree, _ROW_AXES.value) if rows_are_sharded() else tree


class Layout(NamedTuple):
    """The mesh axes, or `None`, over which each batch axis and the rows are split."""

    batch: tuple[Any, ...]
    rows: Any


def on_shards(
    fn: Function, args: tuple, has_rows: tuple, rank: int, keeps_rows: bool, placed: Layout | None
) -> Any:
    """`fn(*args)`, by `shard_map` if the arrays lie on a mesh.

    `has_rows` says for each argument whether its axis after the batch is that of the rows, and `keeps_rows`
    says so of the result. `placed` is the layout of the data, where its type does not show it.
    """
    leaves = jax.tree.leaves(args)
    meshes = (jax.typeof(x).sharding.mesh for x in leaves)
    mesh = next((m for m in meshes if math.prod(m.shape[name] for name in _free(m)) > 1), None)
    if mesh is None:
        return fn(*args)
    with_rows = jax.tree.leaves([x for x, flag in zip(args, has_rows) if flag])
    batch = batch_shape(args, rank)
    layout = _layout(mesh, leaves, with_rows, batch, placed)

    def spec(x: Array, rows: bool) -> PartitionSpec:
        split = (*layout.batch, layout.rows) if rows else layout.batch
        return jax.P(*(None if n == 1 else axes for n, axes in zip(x.shape, split)))

    def local(*args: Any) -> Any:
        with _ROW_AXES(layout.rows):
            return fn(*args)

    in_specs = tuple(jax.tree.map(lambda x, rows=rows: spec(x, rows), x) for x, rows in zip(args, has_rows))
    shapes = jax.eval_shape(fn, *jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args))
    out_specs = jax.tree.map(lambda x: spec(x, keeps_rows), shapes)

    def mapped(*args: Any) -> Any:
        if mesh.explicit_axes:
            args = jax.tree.map(lambda x, spec: jax.reshard(x, _explicit_part(spec, mesh)), args, in_specs)
        return jax.shard_map(
            local, in_specs=in_specs, out_specs=out_specs, axis_names=set(_free(mesh)), check_vma=False
        )(*args)

    def trace() -> Any:
        with wide(), jax.sharding.use_abstract_mesh(mesh):
            return jax.make_jaxpr(mapped)(*jax.tree.map(jax.typeof, args))

    # A caller's vmap bars its mesh axis to shard_map, though here that is a batch axis like any other.
    # The bar is local to a thread.
    with ThreadPoolExecutor(1) as pool, jax.sharding.use_abstract_mesh(mesh):
        return jax.tree.unflatten(
            jax.tree.structure(shapes), jaxpr_as_fun(pool.submit(trace).result())(*leaves)
        )


def _free(mesh: Any) -> tuple[str, ...]:
    return tuple(name for name, kind in zip(mesh.axis_names, mesh.axis_types) if kind != AxisType.Manual)


def _names(axes: Any) -> tuple[str, ...]:
    return () if axes is None else axes if isinstance(axes, tuple) else (axes,)


def _explicit_part(spec: PartitionSpec, mesh: Any) -> PartitionSpec:
    return jax.P(
        *(tuple(name for name in _names(axes) if name in mesh.explicit_axes) or None for axes in spec)
    )


def _layout(
    mesh: Any, leaves: list[Array], with_rows: list[Array], batch: tuple[int, ...], placed: Layout | None
) -> Layout:
    rank = len(batch)
    if placed is not None:
        return Layout((None,) * (rank - len(placed.batch)) + placed.batch, placed.rows)
    lengths = [*batch, with_rows[0].shape[rank] if with_rows else 1]
    split: list[tuple[str, ...]] = []
    for axis in range(rank + 1):
        found = (_names(jax.typeof(x).sharding.spec[axis]) for x in (leaves if axis < rank else with_rows))
        split.append(next((names for names in found if names and not {*names} & {*sum(split, ())}), ()))
    # A type hides how an array lies along automatic axes. Take each to split the first axis that it divides.
    for name in mesh.auto_axes:
        for axis, length in enumerate(lengths):
            if length > 1 and length % math.prod(mesh.shape[each] for each in (*split[axis], name)) == 0:
                split[axis] += (name,)
                break
    return Layout(tuple(names or None for names in split[:-1]), split[-1] or None)
