"""Draws what each rank holds under each engine: python docs/tools/picture.py"""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.patches import Patch, Rectangle

RANKS = LAYERS = 4
#: Bytes per parameter with Adam in fp32, and a colour.
PARTS = {"weights": (4, "#3f51b5"), "gradients": (4, "#f0a030"), "optimizer state": (8, "#3a9d78")}
SHARDED = {
    "ddp": [],
    "oss": ["optimizer state"],
    "sharded_ddp": ["gradients", "optimizer state"],
    "fsdp": list(PARTS),
    "pipeline": list(PARTS),
}
WIDTH, ELSEWHERE = 0.88, "#e8e9ec"


def held(engine, part, rank):
    """The runs of the model, from its first layer at 0 to its last at 1, that a rank holds."""
    if part not in SHARDED[engine]:
        return [(0, 1)]
    if engine == "pipeline":
        return [(rank / RANKS, 1 / RANKS)]
    return [((layer + rank / RANKS) / LAYERS, 1 / RANKS / LAYERS) for layer in range(LAYERS)]


def draw(path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardwise", "font.size": 10})
    figure, axes = plt.subplots(figsize=(8, 4.4), layout="constrained")
    for row, engine in enumerate(SHARDED):
        total = sum(size / (RANKS if part in SHARDED[engine] else 1) for part, (size, _) in PARTS.items())
        axes.text(-0.08, row + 0.4, engine, ha="right", va="center", family="monospace")
        axes.text(RANKS + 0.25, row + 0.4, f"{total:g}", ha="center", va="center")
        for rank in range(RANKS):
            top = row
            for part, (size, colour) in PARTS.items():
                height = size / 20
                axes.add_patch(Rectangle((rank, top), WIDTH, height, color=ELSEWHERE, lw=0))
                for start, length in held(engine, part, rank):
                    corner = rank + WIDTH * start, top
                    axes.add_patch(Rectangle(corner, WIDTH * length, height, color=colour, lw=0))
                top += height
            edges = [rank + WIDTH * layer / LAYERS for layer in range(1, LAYERS)]
            axes.vlines(edges, row, top, color="white", lw=1.5)
    for rank in range(RANKS):
        axes.text(rank + WIDTH / 2, -0.12, f"rank {rank}", ha="center")
    axes.text(RANKS + 0.25, -0.12, "bytes per\nparameter", ha="center")
    axes.set(xlim=(-0.75, RANKS + 0.6), ylim=(len(SHARDED) - 0.15, -0.55))
    axes.axis("off")
    legend = [Patch(color=colour, label=part) for part, (_, colour) in PARTS.items()]
    legend.append(Patch(color=ELSEWHERE, label="on other ranks"))
    title = "Each box is a model of four layers, from left to right."
    figure.legend(handles=legend, title=title, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(Path(__file__).parent.parent / "pictures" / "engines.svg")
