"""Extract walls, with their uncertainty, from a laser scan.

    python examples/walls.py [log]

The log holds CARMEN lines: `FLASER 180` and then 180 ranges. Without one, a room is simulated.
"""

import sys

import numpy as np

import jaxfit

NOISE = 0.01  # Of a range, in metres.
FEWEST = 8  # Beams on a wall.
BEARINGS = np.radians(np.arange(180) - 90)
BEAMS = np.stack([np.cos(BEARINGS), np.sin(BEARINGS)], -1)


def simulated_ranges():
    """Walls 2 m to the right, 4 m ahead and 3 m to the left."""
    reach = np.max(BEAMS @ np.array([[0, -1 / 2], [1 / 4, 0], [0, 1 / 3]]).T, -1)
    return 1 / reach + NOISE * np.random.default_rng(0).standard_normal(180)


def walls(ranges):
    """Fit every run of beams at once, then keep the longest straight runs that do not overlap."""
    points, beam = ranges[:, None] * BEAMS, np.arange(180)
    first, last = np.triu_indices(180, FEWEST - 1)
    runs = (first[:, None] <= beam) & (beam <= last[:, None])
    fits = jaxfit.fit_line(points, runs / NOISE**2)
    astray = (fits.distances(points) > 3.5 * NOISE) | (ranges > 80)  # Beyond 80 m, nothing came back.
    free, chosen = fits.ok & ~(astray & runs).any(-1), []
    while free.any():
        chosen.append(np.argmax(np.where(free, last - first, -1)))
        free &= (last < first[chosen[-1]]) | (first > last[chosen[-1]])
    chosen = np.sort(np.array(chosen, int))
    return fits[chosen], first[chosen], last[chosen]


if __name__ == "__main__":
    if len(sys.argv) > 1:
        ranges = np.loadtxt(sys.argv[1], usecols=range(2, 182), max_rows=1)
    else:
        print("No log was given, so this scan is simulated.")
        ranges = simulated_ranges()
    lines, first, last = walls(ranges)
    for line, (dr, dtheta), i, j in zip(lines, lines.stderr(), first, last):
        angle = f"{np.degrees(line.theta):6.2f} +- {np.degrees(dtheta):.2f} degrees"
        print(f"beams {i:3} to {j:3}: r = {line.r:7.3f} +- {dr:.3f} m, theta = {angle}")
