"""The command line: one subcommand for each run, whose options are the parameters of its `run`."""

import argparse
import importlib
import inspect
import logging
import resource
import sys

import uvloop

RUNS = ("faults", "streams", "soak", "bombs", "restart", "fuzz", "growth")
SHOWN_PROBLEMS = 20


def main():
    parser = argparse.ArgumentParser(prog="scripts/stress")
    commands = parser.add_subparsers(required=True, metavar="NAME")
    for name in RUNS:
        module = importlib.import_module(f"tests.stress.{name}")
        command = commands.add_parser(name, help=module.__doc__.splitlines()[0], description=module.__doc__)
        command.set_defaults(run=module.run)
        for option in inspect.signature(module.run).parameters.values():
            flag, default = f"--{option.name.replace('_', '-')}", option.default
            command.add_argument(flag, type=type(default), default=default, help="default: %(default)r")
    options = vars(parser.parse_args())
    run = options.pop("run")

    logging.getLogger("uvicorn.error").addFilter(lambda record: "without completing" not in record.msg)  # Our breaks.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    report = uvloop.run(run(**options)) if inspect.iscoroutinefunction(run) else run(**options)

    for name, figure in report.figures.items():
        print(f"{name}: {figure}")
    for problem in report.problems[:SHOWN_PROBLEMS]:
        print(f"PROBLEM {problem}")
    print(f"failed, with {len(report.problems)} problems" if report.problems else "passed")
    sys.exit(bool(report.problems))


main()
