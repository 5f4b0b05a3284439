"""The image's health check: `python -m unstall.healthcheck PID` asks the unstall with that process id for /healthz.

It finds the port as the server did: in that process's flags, and in the variables and the file, which it shares.
"""

import argparse
import sys
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from unstall.config.errors import UsageError
from unstall.config.settings import Settings
from unstall.config.sources import load


def check(pid: str) -> None:
    parser = argparse.ArgumentParser()
    for name in ("config", *Settings.model_fields):
        parser.add_argument(f"--{name.replace('_', '-')}", nargs="?")
    flags, _ = parser.parse_known_args(
        [arg for arg in Path("/proc", pid, "cmdline").read_text().split("\0") if arg != "--"]
    )
    settings = load(vars(flags))
    host = (settings.admin_host or settings.host).strip("[]")
    address = "127.0.0.1" if host in ("0.0.0.0", "::") else host
    # Unlike urllib, this takes no notice of HTTP_PROXY.
    with closing(HTTPConnection(address, settings.admin_port or settings.port, timeout=5)) as connection:
        connection.request("GET", "/healthz")
        if (status := connection.getresponse().status) != 200:
            raise HTTPException(f"/healthz answered {status}")


if __name__ == "__main__":
    try:
        check(sys.argv[1])
    except (OSError, HTTPException, UsageError) as error:
        sys.exit(f"unhealthy: {error}")
