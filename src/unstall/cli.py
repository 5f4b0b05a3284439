"""The `unstall` command. Each subcommand imports what it needs, so that `--help` is quick."""

import argparse
import asyncio
import contextlib
import gc
import logging
import os
import sys
from importlib.metadata import version

from unstall.config.errors import UsageError
from unstall.config.settings import Settings
from unstall.config.sources import load
from unstall.core.request import PROBE_TOKENS
from unstall.core.values import bare


def main() -> None:
    flags = vars(_parser().parse_args())
    command = flags.pop("command")
    try:
        sys.exit(command(**flags))
    except UsageError as error:
        print("\n".join(f"unstall: {line}" for line in str(error).splitlines()), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="unstall", description="Recovers turns in which a model only thought.")
    parser.add_argument("--version", action="version", version=f"unstall {version('unstall')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = commands.add_parser(
        "serve",
        help="run the proxy",
        usage="unstall serve --upstream URL [--config FILE] [setting ...]",
        description="Each flag is also a variable, such as UNSTALL_MAX_RETRIES, and a key in the file.",
    )
    serve.set_defaults(command=_serve)
    serve.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    first = ("upstream", "host", "port")
    for name in (*first, *(name for name in Settings.model_fields if name not in (*first, "models"))):
        field = Settings.model_fields[name]
        shown = isinstance(field.default, str | int | float)
        default = f" (default: {str(field.default).lower()})" if shown else ""
        switch = {"nargs": "?", "const": "true"} if field.annotation is bool else {}
        serve.add_argument(f"--{name.replace('_', '-')}", metavar="X", help=f"{field.description}{default}", **switch)  # type: ignore[arg-type]

    demo = commands.add_parser("demo", help="show a recovery on a scripted upstream; needs no model and no key")
    demo.set_defaults(command=_demo)
    demo.add_argument("--serve", action="store_true", help="stay up, and print a curl command to try")
    demo.add_argument("--port", type=int, default=0, help="the proxy's port (default: any free one)")

    doctor = commands.add_parser(
        "doctor", help="provoke a stall on your upstream, and find the settings that recover it"
    )
    doctor.set_defaults(command=_doctor)
    doctor.add_argument("--upstream", metavar="URL", help="as for serve")
    doctor.add_argument("--config", metavar="FILE", help="as for serve")
    doctor.add_argument("--model", help="the model to try (default: the upstream's only one)")
    doctor.add_argument("--api-key", metavar="KEY", help="the upstream's key (default: OPENAI_API_KEY)")
    doctor.add_argument("--cap", type=int, default=256, help="the output tokens to allow (default: 256)")
    doctor.add_argument("--fallback-model", metavar="MODEL", help="also try the step fallback, on this model")
    return parser


def _serve(**flags: str | None) -> None:
    settings = load(flags)

    from unstall.proxy.app import App
    from unstall.proxy.server import ProxyServer
    from unstall.telemetry.logs import LibraryLogs

    _allow_many_sockets()
    app = App(settings)
    log = app.proxy.telemetry.log
    logging.getLogger().addHandler(LibraryLogs(log))
    server = ProxyServer(app)
    upstream = settings.upstream.partition("?")[0]
    log.info(
        "listening", url=server.urls[0], upstream=upstream, mode=settings.mode, status=f"{server.urls[-1]}/unstall/"
    )
    # What is loaded by now stays for good, and a turn leaves next to no cycles, so the collector has little to find.
    gc.freeze()
    gc.set_threshold(10_000)
    server.run_until_signal()


def _demo(serve: bool, port: int) -> None:
    from unstall.commands.demo.show import demo

    if not 0 <= port <= 65535:
        raise UsageError("--port: should be from 0 to 65535")
    asyncio.run(demo(serve, port))


def _doctor(model: str | None, api_key: str | None, cap: int, **flags: str | None) -> None:
    from unstall.commands.doctor.visit import Visit

    if cap <= PROBE_TOKENS:
        raise UsageError(f"--cap: should be above {PROBE_TOKENS}; unstall takes a smaller cap for a probe")
    key = bare(api_key or os.environ.get("OPENAI_API_KEY", "")).removeprefix("Bearer ")
    if not (key.isascii() and key.isprintable()):
        raise UsageError("the key has a character that no key has; copy it again")
    # Nothing listens, so the upstream may well be on the port that `serve` would take.
    asyncio.run(Visit(load({**flags, "port": 0}), key, cap).run(bare(model)))


def _allow_many_sockets() -> None:
    """Each stream takes two, and the usual soft limit is 1,024."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else 10_240, hard))
