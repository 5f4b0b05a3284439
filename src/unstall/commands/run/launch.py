"""Starts the command, then the proxy, and reports when the command has ended."""

import contextlib
import errno
import os
import signal
import socket
import threading
import time
from typing import NoReturn

from unstall import startup
from unstall.commands.run.agents import PROXY_VARIABLES, agent_for
from unstall.commands.run.pointing import Pointer, overrides
from unstall.commands.run.process import Command, end_with
from unstall.commands.run.tally import Tally
from unstall.config.errors import UsageError
from unstall.config.urls import ADDRESSES
lazy from unstall.commands.run.proxy import serve

_SECONDS_TO_END = 2
_LOOPBACK = ("127.0.0.1", "localhost")


def run(command: list[str], upstreams: list[str], flags: dict[str, str]) -> NoReturn:
    if not command:
        raise UsageError("give a command, as in `unstall run -- codex`")
    if fixed := next((name for name in ADDRESSES if name in flags), None):
        raise UsageError(f"--{fixed.replace('_', '-')}: `run` takes a free port on loopback; for another, use `serve`")
    agent = agent_for(command[0])
    urls = overrides(upstreams, agent.vendor)
    _keep_loopback_from_http_proxies()
    listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    pointer = Pointer(command, f"http://127.0.0.1:{listener.getsockname()[1]}", urls)
    agent.point(pointer)
    try:
        process = Command(pointer.command, pointer.environment)
    except OSError as error:
        missing = error.errno == errno.ENOENT
        _say([f"cannot run {command[0]!r}: {'no such command' if missing else error.strerror}"])
        end_with(127 if missing else 126)

    tally, mistakes = Tally(), list[str]()

    def serve_or_stop() -> None:
        startup.begin()
        try:
            serve(listener, flags, pointer, tally)
        except UsageError as error:
            mistakes.extend([*str(error).splitlines(), "the command was told to stop; no request was passed on"])
        except Exception as error:
            mistakes.append(f"the proxy failed with {type(error).__name__}, so the command was told to stop")
        process.send(signal.SIGTERM)
        listener.close()
        time.sleep(_SECONDS_TO_END)
        _say(mistakes)  # The command ignores the signal, as a shell does.

    threading.Thread(target=serve_or_stop, name="proxy", daemon=True).start()
    status = process.wait()
    tally.settle()
    _say(mistakes or tally.lines(agent.hint, pointer.notes))
    end_with(2 if mistakes else status, at_once=not tally.writes)


def _keep_loopback_from_http_proxies() -> None:
    """Otherwise the command would send its requests for us, keys and all, to HTTP_PROXY as plain text."""
    if any(value and name.lower() in PROXY_VARIABLES for name, value in os.environ.items()):
        given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
        for name in ("no_proxy", "NO_PROXY"):
            hosts = (os.environ.get(name) or given).strip()
            os.environ[name] = hosts if hosts == "*" else ",".join(filter(None, (hosts, *_LOOPBACK)))


def _say(lines: list[str]) -> None:
    with contextlib.suppress(OSError):
        os.write(2, "".join(f"unstall: {line}\n" for line in lines).encode(errors="backslashreplace"))
