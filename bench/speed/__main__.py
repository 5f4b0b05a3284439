"""The command line of scripts/bench-speed."""

import argparse
import json
import os
import platform
import resource
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import asdict, replace
from fnmatch import fnmatch
from pathlib import Path
from time import monotonic

from bench.speed.peers import CACHE, PEERS
from bench.speed.report import Results, errors, report
from bench.speed.schedule import Schedule
from bench.speed.upstream import Upstream
from bench.speed.workloads import SUITES, Workload, shrunk


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench-speed", description="Time unstall beside its peers.")
    add = parser.add_argument
    add("--suites", nargs="+", choices=SUITES, default=list(SUITES), help="default: all")
    add("--workloads", nargs="+", metavar="GLOB", default=["*"], help="default: all in the suites")
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="default: all that a workload names")
    add("--repeats", type=int, default=3, help="default: %(default)s")
    add("--seed", type=int, default=1, help="varies the payloads; default: %(default)s")
    add("--seconds", type=float, help="the length of each sample, in place of the workload's own")
    add("--warm-up", type=float, default=1, metavar="FACTOR", help="scales every warm-up")
    add("--profile", default="", metavar="COMMAND", help="put before unstall's command: 'py-spy record -o cpu.svg --'")
    add("--python", default=sys.executable, metavar="PATH", help="time the unstall that this Python has installed")
    add("--smoke", action="store_true", help="a few requests a workload and peer: reports only wrong replies")
    add("--list", action="store_true", help="print the chosen workloads and their peers, and stop")
    add("--out", type=Path, default=CACHE / "speed", help="the folder for report.md, results.json and the logs")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be 1 or more")
    if args.smoke:
        args.repeats, args.warm_up = 1, 0
    return args


def chosen(args: argparse.Namespace) -> list[Workload]:
    workloads = [
        replace(workload, peers=peers, seconds=workload.seconds if args.seconds is None else args.seconds)
        for suite, members in SUITES.items()
        for workload in members
        if suite in args.suites and any(fnmatch(workload.name, pattern) for pattern in args.workloads)
        if (peers := tuple(peer for peer in workload.peers if peer in args.peers))
    ]
    return [shrunk(workload) for workload in workloads] if args.smoke else workloads


def setting() -> dict[str, str]:
    """What a reader needs in order to judge the figures."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return {
        "command": shlex.join(["scripts/bench-speed", *sys.argv[1:]]),
        "commit": subprocess.getoutput("git describe --always --dirty 2>/dev/null"),
        "hardware": f"{len(os.sched_getaffinity(0))} cores of {model}",
        "load average before": f"{os.getloadavg()[0]:.2f}",
        "python": platform.python_version(),
        "node": subprocess.getoutput("node --version"),
        "nginx": subprocess.getoutput("nginx -v").rpartition("/")[2],
        "litellm": " ".join(path.stem.partition("-")[2] for path in CACHE.glob("litellm/lib/*/*/litellm-*.dist-info")),
    }


def main() -> int:
    args = arguments()
    workloads = chosen(args)
    if not workloads:
        raise SystemExit("No workload matches; --list shows them.")
    if args.list:
        print("\n".join(f"{workload.name}: {' '.join(workload.peers)}" for workload in workloads))
        return 0
    if any("nginx" in workload.peers for workload in workloads) and not shutil.which("nginx"):
        raise SystemExit(
            "nginx is missing: install it (on Debian, `apt-get install nginx`) or leave it out of --peers."
        )
    # A thousand streams take two thousand sockets in a peer, and the peers inherit this limit.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # Leave by an exception, so that the peers are stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = args.out.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    for name in PEERS:
        (folder / f"{name}.log").unlink(missing_ok=True)

    launcher = [*shlex.split(args.profile), args.python]
    about, began = setting(), monotonic()
    results: Results = {}
    try:
        with (
            closing(Upstream()) as upstream,
            closing(Schedule(upstream, folder, args.seed, args.repeats, args.warm_up, launcher)) as plan,
        ):
            for workload in workloads:
                print(f"{monotonic() - began:4.0f} s  {workload.name}", file=sys.stderr)
                results[workload.name] = plan.run(workload)
    finally:
        # A run that is cut short still reports the workloads that it finished.
        about["duration"] = f"{monotonic() - began:.0f} s"
        tables = errors(results) if args.smoke else report(workloads, results)
        text = "".join(f"- {key}: {value}\n" for key, value in about.items()) + "\n" + tables
        (folder / "report.md").write_text(text)
        (folder / "results.json").write_text(json.dumps({**about, "results": results}, indent=1, default=asdict))
        print(text)
    return any(sample.faults for by_peer in results.values() for samples in by_peer.values() for sample in samples)


if __name__ == "__main__":
    sys.exit(main())
