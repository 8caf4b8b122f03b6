"""Measures our engines beside their peers and prints Markdown tables. On GPUs it uses them.

python -m benchmarks.run                   # the main workload, with its targets
python -m benchmarks.run pipeline bf16     # other suites
python -m benchmarks.run --only fsdp       # fewer rows
"""

import argparse
import statistics

import torch

from benchmarks import contenders, measure
from benchmarks.workloads import Workload

ENGINES = ["ddp", "oss", "sharded_ddp", "fsdp"]
OURS = [engine + transport for engine in ENGINES for transport in ("", "/network")]
OVERLAPS = ["sharded_ddp/overlap", "sharded_ddp/no-overlap"]
SHARDED_PEERS = ["FSDP2", "DeepSpeed stage 2", "DeepSpeed stage 3"]
PEERS = ["torch DDP", "torch ZeRO", "fairscale", *SHARDED_PEERS]

#: Step time over a peer's, at most, by workload.
TIME_TARGETS = {
    "gpt": [
        ("sharded_ddp", "torch DDP", 0.85),
        ("fsdp", "torch DDP", 1.05),
        ("fsdp/network", "torch DDP", 1.15),
    ],
    "slow-link": [("sharded_ddp/overlap", "torch DDP", 0.95)],
    "small-tensors": [
        ("fsdp/network", "FSDP2", 1.0),
        *((engine, "torch DDP", 1.05) for engine in ENGINES[:3]),
    ],
}
#: Peak and sent bytes per parameter at 4 ranks, at most, by precision.
FOOTPRINT_TARGETS = {
    "fp32": {"oss/network": (11.5, 6.2), "sharded_ddp/network": (7.5, 6.2), "fsdp/network": (4.8, 9.3)},
    "bf16": {"sharded_ddp/network": (6.0, 3.2), "fsdp/network": (4.6, 4.7)},
}


def table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print(
            "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row) + " |"
        )
    print(flush=True)


def target_table(checks):
    if checks:
        rows = [[*check, "met" if round(check[1], 2) <= check[2] else "MISSED"] for check in checks]
        table(["target", "measured", "at most", ""], rows)


def chosen(labels, arguments):
    for label in labels:
        if not contenders.is_installed(label):
            print(f"{label} is not installed, and is left out.\n")
        elif not arguments.only or label in arguments.only:
            yield label


def ratio(runs, label, baseline):
    return statistics.median(measure.ratio(times, label, baseline) for times in runs)


def time_table(labels, workload, arguments, baseline="torch DDP", rate=None):
    labels = list(dict.fromkeys([baseline, *chosen(labels, arguments)]))
    rounds = -(-arguments.rounds // 3) if rate else arguments.rounds  # a throttled step is long, and steady
    runs = [
        measure.step_times(labels, workload, arguments.ranks, rounds, rate) for _ in range(arguments.runs)
    ]
    rows = [
        [
            label,
            round(1000 * statistics.median(seconds for times in runs for seconds in times[label])),
            ratio(runs, label, baseline),
            ", ".join(f"{measure.ratio(times, label, baseline):.2f}" for times in runs),
        ]
        for label in labels
    ]
    table(["", "ms", f"step time / {baseline}", "in each run"], rows)
    return runs


def time_checks(runs, targets, workload="gpt"):
    return [
        (f"{workload}: {label} time / {baseline}", ratio(runs, label, baseline), bound)
        for label, baseline, bound in targets
        if {label, baseline} <= runs[0].keys()
    ]


def footprint_table(labels, workload, arguments):
    held = {
        label: measure.footprint(label, workload, arguments.memory_ranks)
        for label in chosen(labels, arguments)
    }
    rows = [[label, one["peak"], one["sent"] if one["sent"] > 0.05 else ""] for label, one in held.items()]
    table(["", "peak bytes per parameter", "bytes sent per parameter"], rows)
    return held


def footprint_checks(held, precision):
    return [
        (f"{label} {figure}", held[label][figure], bound)
        for label, bounds in FOOTPRINT_TARGETS[precision].items()
        if label in held
        for figure, bound in zip(("peak", "sent"), bounds, strict=True)
    ]


def main_suite(arguments):
    checks = []
    if not arguments.memory_only:
        runs = time_table(["limit", *PEERS, *OURS], Workload(arguments.model), arguments)
        fastest = min(runs[0].keys() & PEERS, key=lambda peer: ratio(runs, peer, "torch DDP"))
        targets = [
            ("ddp", "torch DDP", 1.02),
            ("oss", fastest, 0.90),
            ("sharded_ddp/network", "torch DDP", 0.95),
        ]
        checks += time_checks(runs, targets + TIME_TARGETS["gpt"])
    if not arguments.time_only:
        held = footprint_table(PEERS + OURS, Workload(arguments.model, tokens=8), arguments)
        checks += footprint_checks(held, "fp32")
    target_table(checks)


def master_weights_suite(arguments):
    """torch DDP has no master weights, and stands here under autocast."""
    workload = Workload(arguments.model, 8, "bf16", master_weights=True)
    if not arguments.memory_only:
        time_table([*SHARDED_PEERS, *OURS], workload, arguments)
    if not arguments.time_only:
        held = footprint_table(
            [*SHARDED_PEERS, *(f"{engine}/network" for engine in ENGINES)], workload, arguments
        )
        target_table(footprint_checks(held, "bf16"))


def targets_suite(arguments):
    """Only the rows that have a target for their time, which is far quicker than their suites."""
    settings = {
        "gpt": (Workload(arguments.model), None),
        "slow-link": (Workload(arguments.model, tokens=256), arguments.rate),
        "small-tensors": (Workload("small-tensors"), None),
    }
    checks = []
    for name, (workload, rate) in settings.items():
        labels = [label for *pair, _ in TIME_TARGETS[name] for label in pair]
        checks += time_checks(time_table(labels, workload, arguments, rate=rate), TIME_TARGETS[name], name)
    target_table(checks)


def gpu_suite(arguments):
    """Enough tokens to keep a GPU busy, and few enough rows for a few minutes. Two ranks share a lone card."""
    labels = ["torch DDP", "FSDP2", *ENGINES]
    for precision in ("fp32", "bf16"):
        master_weights = precision == "bf16"
        print(f"### {precision}{', with master weights' * master_weights}\n")
        workload = Workload(arguments.model, 4096, precision, master_weights)
        times = time_table(labels, workload, arguments)[0]
        tokens = workload.tokens * arguments.ranks
        table(
            ["", "tokens a second"], [[one, round(tokens / statistics.median(times[one]))] for one in times]
        )
        footprint_table(labels, Workload(arguments.model, 8, precision, master_weights), arguments)


def small_tensors_suite(arguments):
    time_table(["FSDP2", *OURS], Workload("small-tensors"), arguments)


def bf16_suite(arguments):
    """Few tokens, because most CPUs emulate bf16 so slowly that it would hide all that the engines do."""
    time_table(["FSDP2", *ENGINES], Workload(arguments.model, 8, "bf16"), arguments)


def large_suite(arguments):
    """Linear growth means equal bytes per parameter, and ten times the seconds."""
    rows = []
    for engine in chosen(ENGINES, arguments):
        small, large = (
            measure.footprint(engine, Workload(name, 8), arguments.ranks) for name in ("gpt", "gpt-10x")
        )
        growth = [large[key] / small[key] for key in ("build_seconds", "step_seconds")]
        rows.append([engine, small["peak"], large["peak"], *growth])
    table(
        ["", "peak bytes per parameter", "at 10x", "build and prepare time, 10x / 1x", "step time, 10x / 1x"],
        rows,
    )


def slow_link_suite(arguments):
    labels = ["limit", "FSDP2", *(f"{engine}/network" for engine in ENGINES), *OVERLAPS]
    time_table(labels, Workload(arguments.model, tokens=256), arguments, rate=arguments.rate)


def pipeline_suite(arguments):
    workload = Workload(arguments.model, tokens=256)
    time_table(["pipeline"], workload, arguments, baseline="torch pipelining")
    peaks = {ranks: measure.footprint("pipeline", workload, ranks)["peak"] for ranks in (1, 2, 4)}
    table(
        ["stages", "peak bytes per parameter", "/ one stage"],
        [[n, peak, peak / peaks[1]] for n, peak in peaks.items()],
    )


def hosts_suite(arguments):
    from benchmarks import hosts

    times = hosts.step_times(Workload(arguments.model), arguments.ranks, max(arguments.rounds // 4, 1))
    rows = [
        [host, *(measure.ratio(times, (host, one), (host, None)) for one in ("auto", "network"))]
        for host in ("lightning", "catalyst")
    ]
    table(["", "ddp / the host on torch DDP", "with transport: network"], rows)


SUITES = {
    "main": main_suite,
    "master-weights": master_weights_suite,
    "targets": targets_suite,
    "gpu": gpu_suite,
    "small-tensors": small_tensors_suite,
    "bf16": bf16_suite,
    "large": large_suite,
    "slow-link": slow_link_suite,
    "pipeline": pipeline_suite,
    "hosts": hosts_suite,
}


def main():
    gpus = torch.cuda.device_count()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", default=["main"], metavar="SUITE", help=", ".join(SUITES))
    parser.add_argument("--model", default="gpt", choices=["gpt", "gpt-10x", "tiny"])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--runs", type=int, default=1, help="of each step time, in new processes")
    parser.add_argument("--ranks", type=int, default=2, help="for step times")
    parser.add_argument(
        "--memory-ranks", type=int, default=min(max(gpus, 2), 4) if gpus else 4, help="for memory and traffic"
    )
    parser.add_argument("--rate", default="2gbit", help="of the slow link, for both directions together")
    parser.add_argument(
        "--only", nargs="+", metavar="ROW", choices=["limit", *PEERS, *OURS, *OVERLAPS], help="such as fsdp"
    )
    part = parser.add_mutually_exclusive_group()
    part.add_argument("--time-only", action="store_true")
    part.add_argument("--memory-only", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {unknown.pop()}")
    if "gpu" in arguments.suites and not gpus and arguments.model != "tiny":
        parser.error("torch sees no GPU, and the suite gpu would take a CPU hours")
    for suite in arguments.suites:
        print(f"## {suite}\n", flush=True)
        SUITES[suite](arguments)


if __name__ == "__main__":
    main()
