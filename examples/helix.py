"""Predict helices in proteins by least squares, from sums that are accumulated chunk by chunk.

    python examples/helix.py [train test]

Each file has `<amino acid> <label>` on a line, `h` for a helix, and `<>` at the start of a chain, as in the
data of N. Qian and T. J. Sejnowski (1988). Without files, labelled sequences are generated.
"""

import pathlib
import re
import sys

import numpy as np

import jaxfit

ACIDS = "ACDEFGHIKLMNPQRSTVWY"
WINDOW, CHUNK = 5, 2048


def read(path):
    """Chains, each as its residues' indices and whether they lie in a helix."""
    for chain in pathlib.Path(path).read_text().split("<>")[1:]:
        residues = re.findall(rf"^([{ACIDS}]) +(\S) *$", chain, re.MULTILINE)
        yield (
            np.array([ACIDS.index(acid) for acid, _ in residues], int),
            np.array([label == "h" for _, label in residues]),
        )


def generate(count, seed):
    """Chains in which helices form where the acids nearby favour them."""
    rng, propensity = np.random.default_rng(seed), np.linspace(-1, 1, len(ACIDS))
    for acids in rng.integers(len(ACIDS), size=(count, 200)):
        yield (
            acids,
            np.convolve(propensity[acids], np.ones(WINDOW), "same") + 2 * rng.standard_normal(200) > 1,
        )


def table(chains):
    """A row for each full window: the count of each acid, then a one. The target is the middle label."""
    rows, targets = [], []
    for acids, helix in chains:
        if len(acids) >= WINDOW:
            windows = np.lib.stride_tricks.sliding_window_view(np.eye(len(ACIDS))[acids], WINDOW, axis=0)
            rows.append(np.column_stack([windows.sum(-1), np.ones(len(windows))]))
            targets.append(helix[WINDOW // 2 : WINDOW // 2 + len(windows)])
    return np.concatenate(rows), np.concatenate(targets)


def auc(scores, labels):
    """The chance that a helix scores above a residue that is none, with ties as half."""
    others = np.sort(scores[~labels].round(10))
    return np.mean(
        [np.searchsorted(others, scores[labels].round(10), side) for side in ("left", "right")]
    ) / len(others)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        train, test = read(sys.argv[1]), read(sys.argv[2])
    elif len(sys.argv) == 1:
        print("No files were given, so these sequences and their labels are generated.")
        train, test = generate(80, seed=0), generate(20, seed=1)
    else:
        sys.exit(__doc__)
    (a, b), (a_test, b_test) = table(train), table(test)
    sums = sum(jaxfit.moments(a[i : i + CHUNK], b=b[i : i + CHUNK]) for i in range(0, len(a), CHUNK))
    fit = jaxfit.lstsq(sums, method="eigh")  # The counts add up to the window, so one column is redundant.
    print(f"{sums.count} rows of {a.shape[1]} columns. The rank is {fit.rank}.")
    print(f"rss {fit.rss:.4f}, held-out AUC {auc(fit.predict(a_test), b_test):.4f}")
