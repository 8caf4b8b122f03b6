"""Fills the table of docs/benchmarks.md and draws its plot, from the benchmark's output in results/.

python -m benchmarks.publish                                   # from the output that is there
python -m benchmarks.publish --measure all                     # run the benchmark first, on a quiet machine
python -m benchmarks.publish --measure step-time --rounds 20   # one part, with arguments for benchmarks.run
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"
PAGE = ROOT / "docs" / "benchmarks.md"
PLOT = ROOT / "docs" / "pictures" / "benchmark.svg"
TABLE = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- /results -->)", re.DOTALL)

TIME, PEAK, SENT = "step time / torch DDP", "peak bytes per parameter", "bytes sent per parameter"
PLOTTED = ["torch DDP", "torch ZeRO", "fairscale", "FSDP2", "DeepSpeed stage 2", "DeepSpeed stage 3"]
PLOTTED += [f"{engine}/network" for engine in ("ddp", "oss", "sharded_ddp", "fsdp")]
#: The arguments of `benchmarks.run` for each file, and the page's column for each column that it prints.
MEASUREMENTS = {
    "step-time": (["main", "--time-only"], {TIME: "step time"}),
    "memory": (["main", "--memory-only", "--only", *PLOTTED], {PEAK: "peak bytes", SENT: "bytes sent"}),
    "bf16-memory": (["master-weights", "--memory-only"], {PEAK: "bf16 peak", SENT: "bf16 sent"}),
    "small-tensors": (["small-tensors"], {TIME: "small tensors"}),
    "slow-link": (["slow-link"], {TIME: "slow link"}),
}


def measure(name, further):
    command = ["-m", "benchmarks.run", *MEASUREMENTS[name][0], *further]
    output = subprocess.check_output([sys.executable, *command], cwd=ROOT, text=True)
    (RESULTS / f"{name}.txt").write_text(f"$ python {shlex.join(command)}\n{output}")


def tables(text):
    """Each Markdown table, as its header and its rows."""
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        yield header, rows


def figures():
    """By the page's column and the benchmark's label."""
    found = {}
    for path in RESULTS.glob("*.txt"):
        columns = MEASUREMENTS[path.stem][1]
        for header, rows in tables(path.read_text()):
            for index, title in enumerate(header):
                if title in columns:
                    values = {row[0]: float(row[index]) for row in rows if row[index]}
                    found.setdefault(columns[title], {}).update(values)
    return found


def filled(page, found):
    """The page, in which a column that was not measured stays as it is."""
    ((header, rows),) = tables(TABLE.search(page)[0])
    for row in rows:
        label = row[0].replace("`", "").replace(", ", "/")
        for index, column in enumerate(header):
            if column in found:
                digits = 1 if re.search("peak|sent", column) else 2
                row[index] = f"{found[column][label]:.{digits}f}" if label in found[column] else ""
    lines = ["|".join(["", *(f" {cell} " if cell else " " for cell in row), ""]) for row in [header, *rows]]
    lines.insert(1, "|---" * len(header) + "|")
    return TABLE.sub(lambda _: "\n".join(lines) + "\n", page)


def draw(found, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shardwise", "font.size": 10})
    labels = [label for label in PLOTTED if label in found["peak bytes"] and label in found["step time"]]
    labels.sort(key=found["peak bytes"].get)
    names = [f"shardwise {label.partition('/')[0]}" if "/" in label else label for label in labels]
    colours = ["#3f51b5" if "/" in label else "#b0b4bc" for label in labels]
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.5), sharey=True, layout="constrained")
    titles = {
        "peak bytes": ("Peak bytes per parameter, 4 ranks", "%.1f"),
        "step time": ("Step time / torch DDP's, 2 ranks", "%.2f"),
    }
    for axes, (column, (title, form)) in zip(panels, titles.items(), strict=True):
        bars = axes.barh(names, [found[column][label] for label in labels], color=colours)
        axes.bar_label(bars, fmt=form, padding=3)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xmargin=0.15, frame_on=False)
        axes.tick_params(length=0)
    figure.supxlabel("A GPT of 38M parameters in fp32, on CPUs over gloo. Shorter is better.", fontsize=9)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--measure", nargs="+", default=[], choices=["all", *MEASUREMENTS])
    arguments, further = parser.parse_known_args()
    for name in MEASUREMENTS if "all" in arguments.measure else arguments.measure:
        measure(name, further)
    found = figures()
    PAGE.write_text(filled(PAGE.read_text(), found))
    draw(found, PLOT)


if __name__ == "__main__":
    main()
