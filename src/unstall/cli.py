"""The `unstall` command. Each subcommand imports what it needs, so that `--help` is quick."""

import argparse
import contextlib
import logging
import sys
from importlib.metadata import version

from unstall.settings import Settings
from unstall.sources import SettingsError, load


def main() -> None:
    flags = vars(_parser().parse_args())
    command = flags.pop("command")
    try:
        sys.exit(command(**flags))
    except SettingsError as error:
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
    return parser


def _serve(**flags: str | None) -> None:
    settings = load(flags)

    from unstall.app import App
    from unstall.logs import LibraryLogs
    from unstall.server import ListenError, ProxyServer

    _allow_many_sockets()
    app = App(settings)
    log = app.proxy.telemetry.log
    logging.getLogger().addHandler(LibraryLogs(log))
    try:
        server = ProxyServer(app)
    except ListenError as error:
        raise SettingsError(str(error)) from None
    upstream = settings.upstream.partition("?")[0]
    log.info(
        "listening", url=server.urls[0], upstream=upstream, mode=settings.mode, status=f"{server.urls[-1]}/unstall/"
    )
    server.run_until_signal()


def _allow_many_sockets() -> None:
    """Each stream takes two, and the usual soft limit is 1,024."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if hard > 0 else 10_240, hard))
