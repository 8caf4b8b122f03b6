"""Step time against peak memory, for the docs."""

import matplotlib.pyplot as plt

from benchmarks.contenders import PEERS


def draw(points, path):
    """`points` has, by label, the peak bytes per parameter and the step time relative to torch DDP."""
    figure, axes = plt.subplots(figsize=(7, 4.4), layout="constrained")
    styles = {
        "peers": {"color": "0.45", "marker": "s"},
        "shardwise": {"color": "tab:blue", "marker": "o"},
        "shardwise, transport: network": {"color": "tab:blue", "marker": "o", "facecolors": "none"},
    }
    for label, (peak, time) in points.items():
        kind = "peers" if label in PEERS else "shardwise" + ", transport: network" * ("/" in label)
        is_new = kind not in axes.get_legend_handles_labels()[1]
        axes.scatter(peak, time, label=kind if is_new else None, **styles[kind])
        if "/" in label:  # a line leads to the engine's name
            axes.plot(
                *zip((peak, time), points[label.partition("/")[0]], strict=True), color="tab:blue", lw=0.5
            )
            continue
        offset, side = ((-6, 3), "right") if label in ("fairscale", "torch DDP") else ((6, -3), "left")
        axes.annotate(label, (peak, time), xytext=offset, textcoords="offset points", ha=side, fontsize=8)
    axes.axhline(1, color="0.85", zorder=0)
    axes.set(
        xlabel="peak bytes per parameter, 4 ranks", ylabel="step time / torch DDP, 2 ranks", ylim=(0.5, None)
    )
    axes.margins(x=0.12)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)
