"""The `unstall` command in a process of its own."""

import asyncio
import contextlib
import json
import os
import sys

_USERS = ("UNSTALL_", "OPENAI_", "AZURE_OPENAI_", "ANTHROPIC_", "CLAUDE_", "CODEX_", "OPENCODE_")


@contextlib.asynccontextmanager
async def started(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_USERS)}
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    command = (sys.executable, "-m", "unstall", *arguments)
    process = await asyncio.create_subprocess_exec(*command, env=environment | variables, **pipes)
    try:
        async with asyncio.timeout(120):
            yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def run(*arguments, **variables):
    """The exit status, the output and the errors."""
    async with started(*arguments, **variables) as process:
        out, errors = await process.communicate()
        return process.returncode, out.decode(), errors.decode()


@contextlib.asynccontextmanager
async def serving(upstream, *arguments):
    """The process of `unstall serve`, and its URL."""
    async with started("serve", "--upstream", f"{upstream.origin}/v1", "--port", "0", *arguments) as process:
        yield process, json.loads(await process.stderr.readline())["url"]
