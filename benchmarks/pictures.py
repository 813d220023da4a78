"""Draw the README's pictures, from its example and from the tables of `docs/speed.md`."""

import pathlib
import re

import matplotlib.pyplot as plt

ROOT = pathlib.Path(__file__).parents[1]
HEADLINES = {
    "line 262144 x 16 x 2": "lines of 16 points",
    "line 32768 x 256 x 2": "lines of 256 points",
    "plane 131072 x 32 x 3": "planes of 32 points",
    "lstsq 65536 x 32 x 3": "least squares, 32 x 3",
    "lstsq 512 x 512 x 32": "least squares, 512 x 32",
    "lstsq 100003 x 100 x 4, shared design": "least squares, shared design",
    "grouped lstsq 1048576 x 3, 16384 groups": "least squares by group",
    "spots 32768 x 25": "Gaussian spots",
    "circle 20001 x 50": "circles",
    "york 20001 x 50": "York's lines",
    "align 50001 x 20 x 3": "alignment in space",
    "robust lines 4001 x 100": "robust lines",
    "ransac plane, table scene": "RANSAC plane in a scan",
}

exec(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[0])
plt.gcf().set_size_inches(5, 4.2)
plt.savefig(ROOT / "docs/images/circle.png", dpi=110)

lines = (ROOT / "docs/speed.md").read_text().split("## Cases that nobody tuned")[0].splitlines()
rows = {row[0]: row for row in (line[2:].split(" | ") for line in lines)}
peers, ratios = zip(*((rows[case][2].rsplit(" ", 1)[0], float(rows[case][3])) for case in HEADLINES))
figure, ax = plt.subplots(figsize=(7.5, 4), layout="constrained")
bars = ax.barh([*HEADLINES.values()], ratios, color=["C0" if ratio >= 1 else "C3" for ratio in ratios])
ax.bar_label(
    bars,
    [f"{ratio:g}x {peer}" for ratio, peer in zip(ratios, peers)],
    padding=6,
    fontsize=9,
    backgroundcolor="white",
)
ax.axvline(1, color="0.4", linewidth=0.8)
ax.set(xlabel="speed over that of the fastest peer", xlim=(0, 1.4 * max(ratios)))
ax.invert_yaxis()
ax.spines[["top", "right"]].set_visible(False)
figure.savefig(ROOT / "docs/images/speed.png", dpi=110)
