"""The arguments of the `unstall` command. A subcommand's code is imported when it runs, so that `--help` is quick."""

import argparse
import sys
from importlib.metadata import version

from unstall.config.errors import UsageError
from unstall.config.settings import TABLES, Settings
lazy from unstall.commands.demo.show import demo
lazy from unstall.commands.doctor.visit import doctor
lazy from unstall.commands.serve import serve


def main() -> None:
    flags = vars(_parser().parse_args())
    try:
        match flags.pop("command"):
            case "serve":
                serve(**flags)
            case "demo":
                demo(**flags)
            case "doctor":
                doctor(**flags)
    except UsageError as error:
        print("\n".join(f"unstall: {line}" for line in str(error).splitlines()), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="unstall", description="Recovers turns in which a model only thought.")
    parser.add_argument("--version", action="version", version=f"unstall {version('unstall')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    add = commands.add_parser(
        "serve",
        help="run the proxy",
        usage="unstall serve --upstream URL [--config FILE] [setting ...]",
        description="Each flag is also a variable, such as UNSTALL_MAX_RETRIES, and a key in the file.",
    ).add_argument
    add("--config", metavar="FILE", help="a TOML file of settings")
    first = ("upstream", "host", "port")
    for name in (*first, *(name for name in Settings.model_fields if name not in (*first, *TABLES))):
        field = Settings.model_fields[name]
        shown = isinstance(field.default, str | int | float) and field.default != ""
        default = f" (default: {str(field.default).lower()})" if shown else ""
        switch = {"nargs": "?", "const": "true"} if field.annotation is bool else {}
        switch |= {"action": "append"} if name == "upstream" else {}
        add(f"--{name.replace('_', '-')}", metavar="X", help=f"{field.description}{default}", **switch)  # type: ignore[arg-type]

    add = commands.add_parser("demo", help="show a recovery on a scripted upstream; needs no model or key").add_argument
    add("--serve", action="store_true", help="stay up, and print a curl command to try")
    add("--port", type=int, default=0, help="the proxy's port (default: any free one)")

    add = commands.add_parser("doctor", help="provoke a stall on your upstream, and find what recovers it").add_argument
    add("--upstream", metavar="URL", help="as for serve")
    add("--config", metavar="FILE", help="as for serve")
    add("--model", help="the model to try (default: the upstream's only one)")
    add("--api-key", metavar="KEY", help="the upstream's key (default: OPENAI_API_KEY)")
    add("--cap", type=int, default=256, help="the output tokens to allow (default: 256)")
    add("--fallback-model", metavar="MODEL", help="also try the step fallback, on this model")
    return parser
