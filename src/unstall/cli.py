"""The arguments of the `unstall` command. Slow imports are lazy, as `run` must start its command at once."""

import sys
lazy import argparse
lazy from importlib.metadata import version

from unstall import startup
from unstall.config.errors import UsageError
from unstall.config.urls import ADDRESSES
lazy from unstall.commands.check import check
lazy from unstall.commands.demo.show import demo
lazy from unstall.commands.doctor.command import doctor
lazy from unstall.commands.run.launch import run
lazy from unstall.commands.serve import serve
lazy from unstall.config.settings import TABLES, Settings


def main() -> None:
    try:
        if sys.argv[1:2] == ["run"]:
            _run(sys.argv[2:])
        if sys.argv[1:2] == ["serve"]:
            startup.begin()
        flags = vars(_parser().parse_args())
        match flags.pop("command"):
            case "serve":
                serve(**flags)
            case "check":
                check(**flags)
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
    asks_version = any(word.startswith("--v") for word in sys.argv[1:2])
    parser = argparse.ArgumentParser(prog="unstall", description="Recovers turns in which a model only thought.")
    # Looking the version up takes a twentieth of the start.
    parser.add_argument("--version", action="version", version=f"unstall {version('unstall')}" if asks_version else "")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    for name, usage, purpose in (
        (
            "run",
            "[--upstream URL] [setting ...] -- COMMAND ...",
            "run an agent or any program through a proxy of its own",
        ),
        ("serve", "--upstream URL [--config FILE] [setting ...]", "run the proxy"),
        ("check", "[--config FILE] [setting ...]", "show the settings in force, and whether each upstream answers"),
    ):
        about = (
            f"{purpose.capitalize()}. Each flag is also a variable, such as UNSTALL_MAX_RETRIES, and a key in the file."
        )
        _add_settings(commands.add_parser(name, help=purpose, usage=f"unstall {name} {usage}", description=about), name)

    add = commands.add_parser("demo", help="show a recovery on a scripted upstream; needs no model or key").add_argument
    add("--serve", action="store_true", help="stay up, and print a curl command to try")
    add("--port", type=int, default=0, help="the proxy's port (default: any free one)")

    add = commands.add_parser("doctor", help="provoke a stall on your upstream, and find what recovers it").add_argument
    add("--upstream", metavar="URL", help="as for serve")
    add("--config", metavar="FILE", help="as for serve")
    add("--model", help="the model to try (default: the upstream's only one)")
    add(
        "--api-key",
        metavar="KEY",
        help="the upstream's key (default: OPENAI_API_KEY; for Anthropic, ANTHROPIC_API_KEY)",
    )
    add("--cap", type=int, help="the output tokens to allow (default: 256)")
    add("--replay", metavar="FILE", help="try each step on a stall that --capture has kept")
    add("--fallback-model", metavar="MODEL", help="also try the step fallback, on this model")
    return parser


def _add_settings(parser: argparse.ArgumentParser, command: str) -> None:
    add = parser.add_argument
    add("--config", metavar="FILE", help="a TOML file of settings (default: ~/.config/unstall/config.toml)")
    upstream = Settings.model_fields["upstream"].description
    if command == "run":
        upstream = "in place of where the command would send its requests; openai=URL or anthropic=URL for one vendor's"
    add("--upstream", metavar="URL", action="append", help=upstream)
    for name in sorted(Settings.model_fields, key=lambda name: name not in ("host", "port")):
        if name in ("upstream", *TABLES) or (command == "run" and name in ADDRESSES):
            continue
        field = Settings.model_fields[name]
        default = f" (default: {str(field.default).lower()})" if isinstance(field.default, str | int | float) else ""
        switch = {"nargs": "?", "const": "true"} if field.annotation is bool else {}
        add(f"--{name.replace('_', '-')}", metavar="X", help=f"{field.description}{default}", **switch)  # type: ignore[arg-type]


def _run(words: list[str]) -> None:
    """Without argparse, which would need the list of settings. They are checked once the command has started."""
    flags: dict[str, str] = {}
    upstreams: list[str] = []
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        flag, equals, value = word.partition("=")
        if flag in ("-h", "--help"):
            _parser().parse_args(["run", "--help"])
        if not flag.startswith("--"):
            raise UsageError(f"{flag}: unknown flag; those of the command come after its name")
        if not equals and words and not words[0].startswith("--"):
            value = words.pop(0)
        elif not equals and flag != "--add-forwarded":
            raise UsageError(f"{flag}: needs a value")
        elif not equals:
            value = "true"
        if flag == "--upstream":
            upstreams.append(value)
        else:
            flags[flag[2:].replace("-", "_")] = value
    run(words, upstreams, flags)
