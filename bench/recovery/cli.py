"""The command line."""

import argparse
import asyncio
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp

from bench.recovery import BenchError
from bench.recovery.chart import chart
from bench.recovery.report import report
from bench.recovery.results import Parameters, Results
from bench.recovery.runner import TASKS_PER_STALL, Runner
from bench.recovery.strategies import RETRIES, STANDARD, STEPS, Strategy, parse_strategy
from bench.recovery.summary import score
from bench.recovery.upstream import Upstream


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        parameters = _parameters(args)
        strategies = [parse_strategy(name, args.fallback_model) for name in dict.fromkeys(args.strategies)]
        results = Results(args.results, parameters)
        if not args.report_only:
            asyncio.run(_run(args, results, strategies))
        scores = score(results, [strategy.name for strategy in strategies], args.stalls)
        text, chart_path = report(results, scores), args.results.with_suffix(".svg")
        print(text)
        args.results.with_suffix(".md").write_text(text, encoding="utf-8")
        chart_path.write_text(chart(parameters, scores), encoding="utf-8")
        print(f"Wrote {args.results.with_suffix('.md')} and {chart_path}", file=sys.stderr)
    except (BenchError, OSError) as error:
        print(f"bench-recovery: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("bench-recovery: interrupted; run the same command to resume", file=sys.stderr)
        return 130
    return 0


async def _run(args: argparse.Namespace, results: Results, strategies: list[Strategy]) -> None:
    for strategy in strategies:
        results.check_fingerprint(strategy.name, strategy.fingerprint())
    most = args.stalls * (TASKS_PER_STALL + sum(1 if s.settings is None else RETRIES for s in strategies))
    print(f"At most {most} generations, {args.concurrency} at a time; results go to {results.path}", file=sys.stderr)
    url = results.parameters.upstream
    async with (
        _session(args.timeout, trust_env=urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1")) as session,
        _session(args.timeout * RETRIES + 30, trust_env=False) as loopback,
    ):
        upstream = Upstream(session, url, os.environ.get(args.key_env, "").strip(), args.key_env)
        runner = Runner(upstream, loopback, results, asyncio.Semaphore(args.concurrency))
        await runner.try_all(strategies, await runner.collect(args.stalls))


def _session(seconds: float, *, trust_env: bool) -> aiohttp.ClientSession:
    # A new connection costs nothing beside a generation, and a stale one would end the run.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=30),
        trust_env=trust_env,
    )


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
    if ample_cap <= args.cap:
        raise BenchError("--ample-cap must be above --cap")
    if args.results.suffix in (".md", ".svg"):
        raise BenchError("--results must not end in .md or .svg: the report and the chart take those names")
    upstream = args.upstream.rstrip("/")
    return Parameters(upstream, args.model, args.seed, args.cap, ample_cap, args.cap_field, args.temperature)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scripts/bench-recovery",
        description="Collect real stalls from a model, and measure how each strategy recovers them. "
        "Run the same command again to resume.",
    )
    add = parser.add_argument
    add("--upstream", required=True, metavar="URL", help="the base URL, such as http://127.0.0.1:8080/v1")
    add("--model", required=True, help="a reasoning model")
    add("--key-env", default="OPENAI_API_KEY", metavar="NAME", help="the variable with the key (%(default)s)")
    add("--seed", type=int, default=1, help="picks the tasks (%(default)s)")
    add("--stalls", type=_positive, default=48, metavar="N", help="shared evenly by the four kinds (%(default)s)")
    add("--cap", type=_positive, default=256, metavar="N", help="the token cap that causes stalls (%(default)s)")
    add("--ample-cap", type=_positive, metavar="N", help="the ceiling's cap (8 times --cap)")
    add(
        "--cap-field",
        choices=("max_tokens", "max_completion_tokens"),
        default="max_tokens",
        help="OpenAI's reasoning models need the second (%(default)s)",
    )
    add("--temperature", type=float, metavar="T", help="(the upstream's default)")
    add(
        "--strategies",
        nargs="+",
        default=STANDARD,
        metavar="NAME",
        help=f"({' '.join(STANDARD)}); also a single step ({', '.join(STEPS)}) or a .toml file of settings; "
        "+hidden-cap or +hidden-reasoning may follow any but the ceiling",
    )
    add("--fallback-model", metavar="MODEL", help="for the fallback step")
    add("--concurrency", type=_positive, default=8, metavar="N", help="requests at a time (%(default)s)")
    add("--timeout", type=_positive, default=1800, metavar="SECONDS", help="for one generation (%(default)s)")
    add(
        "--results",
        type=Path,
        default=Path(".cache/recovery/results.jsonl"),
        metavar="FILE",
        help="the report and the chart are written beside it (%(default)s)",
    )
    add("--report-only", action="store_true", help="send nothing; report what the results file has")
    return parser
