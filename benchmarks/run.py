"""Measures our engines beside their peers and prints Markdown tables. On GPUs it uses them.

python -m benchmarks.run                 # the main workload, with its targets
python -m benchmarks.run pipeline bf16   # other suites
"""

import argparse
import os
import statistics
import subprocess
import sys

import torch

from benchmarks import measure
from benchmarks.measure import ratio
from benchmarks.workloads import Workload

ENGINES = ["ddp", "oss", "sharded_ddp", "fsdp"]
OURS = [engine + transport for engine in ENGINES for transport in ("", "/network")]
PEERS = ["torch DDP", "torch ZeRO", "fairscale", "FSDP2"]


def table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print(
            "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row) + " |"
        )
    print(flush=True)


def time_table(labels, workload, arguments, baseline="torch DDP"):
    times = measure.step_times(labels, workload, arguments.ranks, arguments.rounds)
    rows = [
        [label, round(1000 * statistics.median(times[label])), ratio(times, label, baseline)]
        for label in labels
    ]
    table(["", "ms", f"step time / {baseline}"], rows)
    return times


def main_suite(arguments):
    times = time_table(["limit", *PEERS, *OURS], Workload(arguments.model), arguments)
    fastest = min(PEERS, key=lambda peer: ratio(times, peer, "torch DDP"))
    checks = [
        (f"{label} time / {baseline}", ratio(times, label, baseline), bound)
        for label, baseline, bound in [
            ("ddp", "torch DDP", 1.02),
            ("oss", fastest, 0.90),
            ("sharded_ddp", fastest, 0.90),
            ("sharded_ddp/network", "torch DDP", 1.02),
            ("fsdp", "FSDP2", 0.55),
            ("fsdp/network", "FSDP2", 0.70),
        ]
    ]
    if not arguments.time_only:
        workload = Workload(arguments.model, tokens=8)
        held = {label: measure.footprint(label, workload, arguments.memory_ranks) for label in PEERS + OURS}
        table(
            ["", "peak bytes per parameter", "bytes sent per parameter"],
            [[k, v["peak"], v["sent"]] for k, v in held.items()],
        )
        for engine, peak, sent in [("oss", 11.5, 6.2), ("sharded_ddp", 9.0, 6.2), ("fsdp", 6.5, 9.3)]:
            checks += [
                (f"{label} peak", held[label]["peak"], peak) for label in (engine, f"{engine}/network")
            ]
            checks.append((f"{engine}/network sent", held[f"{engine}/network"]["sent"], sent))
        if arguments.plot:
            from benchmarks.plot import draw

            draw(
                {label: (held[label]["peak"], ratio(times, label, "torch DDP")) for label in held},
                arguments.plot,
            )
    table(
        ["target", "measured", "at most", ""],
        [[*check, "met" if check[1] <= check[2] else "MISSED"] for check in checks],
    )


def small_tensors_suite(arguments):
    time_table(["torch DDP", "FSDP2", *OURS], Workload("small-tensors"), arguments)


def bf16_suite(arguments):
    """Few tokens, because most CPUs emulate bf16 so slowly that it would hide all that the engines do."""
    time_table(["torch DDP", "FSDP2", *ENGINES], Workload(arguments.model, 8, "bf16"), arguments)


def large_suite(arguments):
    """Linear growth means equal bytes per parameter, and ten times the seconds."""
    rows = []
    for engine in ENGINES:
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
    """Needs root. Loopback is throttled in a network namespace that ends with the run."""
    if "SHARDWISE_THROTTLED" not in os.environ:
        throttle = (
            f"ip link set lo up && tc qdisc add dev lo root tbf rate {arguments.rate} burst 4mb latency 500ms"
        )
        command = [
            sys.executable,
            "-m",
            "benchmarks.run",
            "slow-link",
            f"--rounds={min(arguments.rounds, 7)}",
            f"--model={arguments.model}",
        ]
        environment = os.environ | {"SHARDWISE_THROTTLED": "1", "GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run(
            ["unshare", "--net", "sh", "-c", f'{throttle} && exec "$@"', "sh", *command],
            env=environment,
            check=True,
        )
        return
    labels = [
        "limit",
        "torch DDP",
        "FSDP2",
        *(f"{engine}/network" for engine in ENGINES),
        "sharded_ddp/no-overlap",
    ]
    time_table(labels, Workload(arguments.model, tokens=256), arguments)


def pipeline_suite(arguments):
    workload = Workload(arguments.model, tokens=256)
    time_table(["torch pipelining", "pipeline"], workload, arguments, baseline="torch pipelining")
    peaks = {ranks: measure.footprint("pipeline", workload, ranks)["peak"] for ranks in (1, 2, 4)}
    table(
        ["stages", "peak bytes per parameter", "/ one stage"],
        [[n, peak, peak / peaks[1]] for n, peak in peaks.items()],
    )


def hosts_suite(arguments):
    from benchmarks import hosts

    times = hosts.step_times(Workload(arguments.model), arguments.ranks, max(arguments.rounds // 4, 1))
    rows = [
        [host, *(ratio(times, (host, one), (host, None)) for one in ("auto", "network"))]
        for host in ("lightning", "catalyst")
    ]
    table(["", "ddp / the host on torch DDP", "with transport: network"], rows)


SUITES = {
    "main": main_suite,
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
    parser.add_argument("--model", default="gpt", choices=["gpt", "tiny"])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--ranks", type=int, default=min(gpus, 2) or 2, help="for step times")
    parser.add_argument("--memory-ranks", type=int, default=min(gpus, 4) or 4, help="for memory and traffic")
    parser.add_argument("--rate", default="2gbit", help="of the slow link, for both directions together")
    parser.add_argument("--time-only", action="store_true")
    parser.add_argument("--plot", metavar="FILE.png")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {unknown.pop()}")
    for suite in arguments.suites:
        if "SHARDWISE_THROTTLED" not in os.environ:
            print(f"## {suite}\n", flush=True)
        SUITES[suite](arguments)


if __name__ == "__main__":
    main()
