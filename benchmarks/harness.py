"""Time contestants side by side, check their answers, and print a table."""

import dataclasses
import importlib.util
import time
from collections.abc import Callable

import jax
import numpy as np

CHECKED = 64  # The answers of so many fits are checked.


@dataclasses.dataclass
class Entry:
    """One way to do a job."""

    name: str
    run: Callable
    """Does the job on data that is already where it needs it."""
    answer: Callable = lambda out: out
    """Takes from its output the array that is checked. Not timed."""
    fraction: float = 1.0
    """The part of the batch that it is given. A slow peer's time is scaled up from that part."""
    is_peer: bool = True
    """A reference line is shown, but sets no ratio."""


@dataclasses.dataclass
class Race:
    """jaxfit's entry, its peers, and the float64 answer for the first fits of the batch."""

    data: tuple
    ours: Entry
    peers: list[Entry]
    expected: np.ndarray
    tolerance: float = 5e-7
    compiled: Callable | None = None
    """The function of `data` whose scratch memory is reported."""


@dataclasses.dataclass
class Case:
    name: str
    prepare: Callable[[], Race]
    ratio: float = 2
    """The target: so many times the speed of the fastest peer."""
    milliseconds: float | None = None
    """The target on an H100."""


def on_gpu():
    return jax.default_backend() != "cpu"


def installed(module):
    return importlib.util.find_spec(module) is not None


def random(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape, dtype)


def jitted(name, fn, *data, fraction=1.0, **options):
    """A JAX peer."""
    part, fn = [x[: max(1, int(len(x) * fraction))] for x in data], jax.jit(fn)
    return Entry(name, lambda: fn(*part), fraction=fraction, **options)


def torched(name, fn, *data, fraction=1.0, **options):
    """A PyTorch peer, on the same kind of device."""
    import torch

    device = "cuda" if on_gpu() else "cpu"
    part = [torch.tensor(np.asarray(x[: max(1, int(len(x) * fraction))]), device=device) for x in data]

    def run():
        out = fn(*part)
        if on_gpu():
            torch.cuda.synchronize()
        return out.cpu() if out.numel() < 1000 else out

    return Entry(name, run, fraction=fraction, **({"answer": lambda out: out.cpu()} | options))


def _seconds(entry, calls):
    """Short calls are queued, and waited for once."""
    start = time.perf_counter()
    for _ in range(calls):
        out = entry.run()
    jax.block_until_ready(out)
    return (time.perf_counter() - start) / calls / entry.fraction


def _error(entry, expected):
    found = np.asarray(entry.answer(entry.run())).astype(float)
    if found.ndim:
        found, expected = found[: len(expected)], expected[: len(found)]
    return np.abs(found - expected).max() / np.abs(expected).max()


def measure(case, seconds):
    """One row of the table. Entries take turns, and each scores the median of its rounds' best times."""
    race = case.prepare()
    first_call = _seconds(race.ours, 1)
    read = jitted("read", lambda *xs: [x.sum() for x in xs], *map(jax.device_put, race.data), is_peer=False)
    errors = {entry.name: _error(entry, race.expected) for entry in [race.ours, *race.peers]}
    entries, rounds = [race.ours, read, *race.peers], 3
    times = {entry.name: [] for entry in entries}
    for _ in range(rounds):
        for entry in entries:
            once = _seconds(entry, 1) * entry.fraction
            calls = 20 if once < 1e-3 or (on_gpu() and once < 1e-2) else 1
            repeats = int(np.clip(seconds / rounds / once / calls, 0, 50))
            times[entry.name].append(
                min([once / entry.fraction, *(_seconds(entry, calls) for _ in range(repeats))])
            )
    ms = {name: 1e3 * np.median(x) for name, x in times.items()}
    ours, peers = ms[race.ours.name], sorted(race.peers, key=lambda entry: ms[entry.name])
    best = next((entry for entry in peers if entry.is_peer), None)
    ratio = ms[best.name] / ours if best else np.nan
    is_right = errors[race.ours.name] <= race.tolerance
    timed = on_gpu() and case.milliseconds
    met = ours <= case.milliseconds if timed else ratio >= case.ratio

    def describe(entry):
        label = entry.name if entry.is_peer else f"[{entry.name}]"
        return f"{label} {'~' * (entry.fraction < 1)}{ms[entry.name]:.3g} ({errors[entry.name]:.0e})"

    scratch = ""
    if race.compiled:
        memory = jax.jit(race.compiled).lower(*race.data).compile().memory_analysis()
        scratch = f"{memory.temp_size_in_bytes / sum(x.nbytes for x in race.data):.2f}"
    return [
        case.name + ("" if is_right else ", WRONG"),
        f"{ms['read']:.2g}",
        f"{ours:.3g} ({errors[race.ours.name]:.0e})",
        describe(best) if best else "none installed",
        f"{ratio:.1f}",
        (f"{case.milliseconds} ms" if timed else f"{case.ratio:g}x") + ("" if met else ", missed"),
        f"{ours * 1e6 / sum(x.nbytes for x in race.data):.2g}",
        f"{first_call - ours / 1e3:.1f}",
        scratch,
        ", ".join(describe(entry) for entry in peers if entry is not best),
    ]


COLUMNS = [
    "case",
    "read once",
    "jaxfit",
    "fastest peer",
    "ratio",
    "target",
    "ns a byte",
    "compile, s",
    "scratch",
    "others",
]


def looped(name, fn, *data, count=CHECKED, **options):
    """A peer that takes one set at a time, timed on the first few."""
    sets = list(zip(*(np.asarray(x[:count]) for x in data)))
    return Entry(name, lambda: [fn(*one) for one in sets], fraction=len(sets) / len(data[0]), **options)
