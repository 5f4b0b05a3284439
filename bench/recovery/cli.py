"""The command line."""

import argparse
import asyncio
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from bench.recovery import BenchError
from bench.recovery.apis import APIS
from bench.recovery.cases import KINDS, SUITES, TRIES, saved_cases, slots
from bench.recovery.chart import chart
from bench.recovery.proxy import Proxies
from bench.recovery.replies import replies
from bench.recovery.report import report
from bench.recovery.results import Parameters, Results
from bench.recovery.runner import Runner
from bench.recovery.scores import score
from bench.recovery.strategies import CONDITIONS, FORGE, NOT_STALLED, ROOT, STANDARD, STEPS, Strategy, parse_strategy
from bench.recovery.upstream import Upstream


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    counts = {kind: count for given in args.cases for kind, count in given.items()}
    names = list(dict.fromkeys(args.strategies))
    try:
        strategies = [parse_strategy(name, args.fallback_model) for name in names if name != NOT_STALLED]
        results = Results(args.results, _parameters(args))
        if not args.report_only:
            asyncio.run(_run(args, results, counts, strategies))
        _write(results, names, counts)
    except (BenchError, OSError) as error:
        print(f"bench-recovery: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("bench-recovery: interrupted; run the same command to resume", file=sys.stderr)
        return 130
    return 0


def _write(results: Results, names: list[str], counts: dict[str, int]) -> None:
    scores = score(results, names, saved_cases(results, counts))
    text = report(results.parameters, scores)
    print(text)
    files = {"report.md": text, "replies.md": replies(results, scores), "chart.svg": chart(results.parameters, scores)}
    for name, content in files.items():
        (results.path / name).write_text(content, encoding="utf-8", errors="replace")
    print(f"Wrote {', '.join(files)} in {results.path}", file=sys.stderr)


async def _run(args: argparse.Namespace, results: Results, counts: dict[str, int], strategies: list[Strategy]) -> None:
    wanted = slots(results.parameters, counts)
    print(f"{len(wanted)} stalls, {args.concurrency} at a time; results go to {results.path}", file=sys.stderr)
    local = urlsplit(results.parameters.upstream).hostname in ("127.0.0.1", "localhost", "::1")
    # To the model, a new connection costs nothing beside a generation, and a stale one would end the run.
    unpooled = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    pooled = httpx.Limits(max_connections=None, keepalive_expiry=2)
    async with (
        httpx.AsyncClient(timeout=httpx.Timeout(args.timeout, connect=30), limits=unpooled, trust_env=not local) as far,
        httpx.AsyncClient(timeout=4 * args.timeout, limits=pooled, trust_env=False) as near,
    ):
        upstream = Upstream(far, results, os.environ.get(args.key_env, "").strip(), args.key_env)
        proxies = Proxies(near, args.source.resolve(), args.timeout)
        for strategy in strategies:
            proxies.fingerprint(strategy)  # Fails on a missing proxy, before anything is paid for.
        runner = Runner(upstream, proxies, args.concurrency)
        await runner.collect(wanted)
        cases = saved_cases(results, counts)
        if len(cases) < len(wanted):
            shortfall = f"{len(cases)} of {len(wanted)} stalls after {TRIES} tries each"
            advice = "lower --cap, and check that --model is one that reasons"
            if not cases:
                raise BenchError(f"{shortfall}; {advice}")
            print(f"Only {shortfall}; {advice}", file=sys.stderr)
        await runner.try_all(strategies, cases)


def _parameters(args: argparse.Namespace) -> Parameters:
    try:
        url = urlsplit(args.upstream)
    except ValueError:
        url = urlsplit("")
    if url.scheme not in ("http", "https") or not url.hostname or url.query or url.username:
        raise BenchError("--upstream must look like http://127.0.0.1:8080/v1, with no query or credentials")
    ample_cap = args.ample_cap or 8 * args.cap
    if args.cap <= 64:
        raise BenchError("--cap must be above 64: unstall takes a smaller cap for a probe and leaves it alone")
    if ample_cap < args.cap:
        raise BenchError("--ample-cap must not be below --cap")
    if ample_cap == args.cap and NOT_STALLED in args.strategies:
        raise BenchError(f"{NOT_STALLED} needs an --ample-cap above --cap; raise it, or name the --strategies")
    upstream, names = args.upstream.rstrip("/"), list(dict.fromkeys(args.apis))
    return Parameters(upstream, args.model, args.seed, args.cap, ample_cap, args.cap_field, args.temperature, names)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _counts(text: str) -> dict[str, int]:
    kind, _, count = text.partition("=")
    if text not in SUITES and not (kind in KINDS and count):
        raise argparse.ArgumentTypeError(f"{text!r} is not jobs, tasks or KIND=N; the kinds are {', '.join(KINDS)}")
    return SUITES.get(text) or {kind: _positive(count)}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scripts/bench-recovery",
        description="Stall a real model, and measure how each strategy recovers. Run the same command again to resume.",
    )
    add = parser.add_argument
    add("--upstream", required=True, metavar="URL", help="the base URL, such as http://127.0.0.1:8080/v1")
    add("--model", required=True, help="a reasoning model")
    add("--key-env", default="OPENAI_API_KEY", metavar="NAME", help="the variable with the key (%(default)s)")
    add("--seed", type=int, default=1, help="picks the jobs and tasks (%(default)s)")
    add(
        "--cases",
        nargs="+",
        type=_counts,
        default=[SUITES["jobs"]],
        metavar="WHAT",
        help=f"jobs (the default), tasks, or counts such as step=20; the kinds are {', '.join(KINDS)}",
    )
    add(
        "--apis", nargs="+", choices=APIS, default=list(APIS), help="jobs take them in turn; tasks take the first (all)"
    )
    add("--cap", type=_positive, default=256, metavar="N", help="the client's token cap (%(default)s)")
    add("--ample-cap", type=_positive, metavar="N", help="for the reply that a stall is cut from (8 times --cap)")
    add(
        "--cap-field",
        choices=("max_tokens", "max_completion_tokens"),
        default="max_tokens",
        help="on Chat; OpenAI's reasoning models need the second (%(default)s)",
    )
    add("--temperature", type=float, metavar="T", help="(the upstream's default)")
    add(
        "--strategies",
        nargs="+",
        default=STANDARD,
        metavar="NAME",
        help=f"({' '.join(STANDARD)}); also {FORGE}, a single step ({', '.join(STEPS)}) or a .toml file of settings. "
        f"+{' or +'.join(CONDITIONS)} may follow, and then @LABEL, to keep two versions' trials apart",
    )
    add("--source", type=Path, default=ROOT, metavar="DIR", help="the checkout whose unstall is run (this one)")
    add("--fallback-model", metavar="MODEL", help="for the fallback step")
    add("--concurrency", type=_positive, default=8, metavar="N", help="requests at a time (%(default)s)")
    add("--timeout", type=_positive, default=1800, metavar="SECONDS", help="for one recovery (%(default)s)")
    add(
        "--results",
        type=Path,
        default=Path(".cache/recovery/results"),
        metavar="DIR",
        help="gets every generation, report.md, replies.md and chart.svg (%(default)s)",
    )
    add("--report-only", action="store_true", help="send nothing; report what the results folder has")
    return parser
