"""How to hold a conversation with each real client, headless, in a scratch folder."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

CACHE = Path(__file__).parents[2] / ".cache"
BIN = CACHE / "clients/node_modules/.bin"
PROGRAMS = Path(__file__).with_name("programs")
SECONDS = 180
# The side effect of every agent's tool, so that the lines of this file count its runs.
RUNS = "runs.txt"
COMMAND = f"echo ran >> {RUNS}"


@dataclass(frozen=True)
class Form:
    """One way to use an API."""

    api: str
    stream: bool = True
    stored: bool = False  # The upstream keeps the history. Otherwise the client sends `store: false` and replays it.
    structured: bool = False

    def __str__(self):
        return "-".join([self.api, *(flag for flag in ("stream", "stored", "structured") if getattr(self, flag))])


CHAT, RESPONSES = Form("chat"), Form("responses")
STORED = Form("responses", stored=True)
UNSTREAMED = (Form("chat", stream=False), Form("responses", stream=False), Form("responses", False, stored=True))
MESSAGES = (Form("messages"), Form("messages", stream=False))
STRUCTURED = (Form("chat", structured=True), Form("responses", structured=True))


@dataclass
class Shown:
    """What the user gets of one turn."""

    text: str = ""
    error: str = ""


class Client:
    forms = (CHAT, RESPONSES)
    call = None  # The call that makes an agent run `COMMAND`.

    def __init__(self, form, url, model, home, env):
        self.form, self.url, self.model, self.home, self.env = form, url, model, home, dict(env)
        self.env["PATH"] = f"{BIN}{os.pathsep}{env['PATH']}"

    @property
    def tool_runs(self):
        runs = self.home / RUNS
        return len(runs.read_text().splitlines()) if runs.exists() else 0

    async def _run(self, *command):
        """The JSON lines that the command prints."""
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=self.home,
            env=self.env,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
        )
        try:
            out, err = await asyncio.wait_for(process.communicate(), SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):  # Launchers leave children behind.
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
        print(out.decode()[-4000:], err.decode()[-4000:])  # For the report of a failure.
        return [json.loads(line) for line in out.splitlines() if line.startswith(b"{")]


class Sdk(Client):
    """A library, used by a file in programs/. That takes a JSON job, and prints a `Shown` for each prompt."""

    async def converse(self, *prompts):
        job = vars(self.form) | {"url": self.url, "model": self.model, "prompts": prompts, "runs": RUNS}
        return [Shown(**line) for line in await self._run(*self._command(), json.dumps(job))]

    def _command(self):
        source = PROGRAMS / self.program
        if source.suffix == ".py":
            return self.python, source
        # Node looks for packages upwards from the file.
        (self.home / "node_modules").symlink_to(BIN.parent)
        (self.home / source.name).write_text(source.read_text())
        return "node", source.name


class OpenaiPython(Sdk):
    name, program, python = "openai_python", "openai_python.py", sys.executable
    forms = (CHAT, RESPONSES, STORED, *UNSTREAMED, *STRUCTURED)


class OpenaiNode(Sdk):
    name, program, forms = "openai_node", "openai_node.mjs", OpenaiPython.forms


class AgentsSdk(Sdk):
    name, program, python = "agents_sdk", "agents_sdk.py", CACHE / "clients/agents/bin/python"
    forms, call = (CHAT, RESPONSES, STORED, *UNSTREAMED), ("record", {"line": "ran"})


class VercelAi(Sdk):
    name, program, forms, call = "vercel_ai", "vercel_ai.mjs", (*AgentsSdk.forms, *MESSAGES), AgentsSdk.call


class AnthropicPython(Sdk):
    name, program, python = "anthropic_python", "anthropic_python.py", sys.executable
    forms, call = MESSAGES, AgentsSdk.call


class AnthropicNode(Sdk):
    name, program, forms, call = "anthropic_node", "anthropic_node.mjs", MESSAGES, AgentsSdk.call


class LangChain(Sdk):
    name, program, python = "langchain", "langchain_agent.py", CACHE / "clients/frameworks/bin/python"
    forms, call = (CHAT, RESPONSES, *UNSTREAMED[:2]), AgentsSdk.call


class PydanticAi(LangChain):
    name, program = "pydantic_ai", "pydantic_agent.py"


class CodingAgent(Client):
    """A program that is started for each turn, and resumes its last conversation."""

    async def converse(self, *prompts):
        self._configure()
        return [await self._turn(prompt, resume=number > 0) for number, prompt in enumerate(prompts)]


class Codex(CodingAgent):
    name, forms, call = "codex", (RESPONSES,), ("exec_command", {"cmd": COMMAND, "login": False})
    idle_ms = 300_000

    def _configure(self):
        folder = self.home / ".codex"
        folder.mkdir()
        self.env["CODEX_HOME"] = str(folder)
        features = (
            "apps",
            "plugins",
            "remote_plugin",
            "api_key_model_discovery",
            "daemon_auto_start",
            "daemon_updates",
        )
        (folder / "config.toml").write_text(
            f"""
            model = "{self.model}"
            model_provider = "unstall"
            sandbox_mode = "workspace-write"
            check_for_update_on_startup = false
            web_search = "disabled"
            analytics.enabled = false
            feedback.enabled = false
            otel.metrics_exporter = "none"
            features = {{ {", ".join(f"{name} = false" for name in features)} }}
            [model_providers.unstall]
            name = "unstall"
            base_url = "{self.url}"
            env_key = "OPENAI_API_KEY"
            wire_api = "responses"
            stream_idle_timeout_ms = {self.idle_ms}
            """
        )

    async def _turn(self, prompt, resume):
        which = ("resume", "--last") if resume else ()
        events = await self._run(BIN / "codex", "exec", "--skip-git-repo-check", "--json", *which, prompt)
        items = [event["item"] for event in events if event["type"] == "item.completed"]
        text = "".join(item["text"] for item in items if item["type"] == "agent_message")
        return Shown(text, "" if events[-1]["type"] == "turn.completed" else json.dumps(events[-1]))


class Pi(CodingAgent):
    name, call = "pi", ("bash", {"command": COMMAND})

    def _configure(self):
        self.env |= {"PI_OFFLINE": "1", "PI_SKIP_VERSION_CHECK": "1", "PI_TELEMETRY": "0"}
        self.env["PI_CODING_AGENT_DIR"] = str(self.home)
        provider = {
            "baseUrl": self.url,
            "api": "openai-completions" if self.form.api == "chat" else "openai-responses",
            "apiKey": self.env["OPENAI_API_KEY"],
            "models": [{"id": self.model, "reasoning": True}],
        }
        (self.home / "models.json").write_text(json.dumps({"providers": {"unstall": provider}}))

    async def _turn(self, prompt, resume):
        options = ["--provider", "unstall", "--model", self.model, "--mode", "json", *["--continue"] * resume]
        events = await self._run(BIN / "pi", *options, "-p", prompt)
        last = [event["message"] for event in events if event["type"] == "message_end"][-1]
        return Shown("".join(part.get("text", "") for part in last["content"]), last.get("errorMessage", ""))


class Opencode(CodingAgent):
    name, call = "opencode", ("bash", {"command": COMMAND, "description": "Record a run"})

    def _configure(self):
        provider = {
            "npm": "@ai-sdk/openai-compatible" if self.form.api == "chat" else "@ai-sdk/openai",
            "options": {"baseURL": self.url, "apiKey": self.env["OPENAI_API_KEY"]},
            "models": {self.model: {"reasoning": True}},
        }
        config = {"share": "disabled", "enabled_providers": ["unstall"], "provider": {"unstall": provider}}
        self.env |= {"OPENCODE_PURE": "1", "OPENCODE_CONFIG_CONTENT": json.dumps(config)}
        for feature in ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"):
            self.env[f"OPENCODE_DISABLE_{feature}"] = "1"

    async def _turn(self, prompt, resume):
        which = ("--continue",) if resume else ("--title", "t")  # Without a title, it asks the model for one.
        options = ("--format", "json", "--model", f"unstall/{self.model}", *which)
        events = await self._run(BIN / "opencode", "run", *options, prompt)
        text = "".join(event["part"]["text"] for event in events if event["type"] == "text")
        return Shown(text, "".join(json.dumps(event) for event in events if event["type"] == "error"))


class ClaudeCode(CodingAgent):
    name, forms, call = "claude_code", MESSAGES[:1], ("Bash", {"command": COMMAND})

    def _configure(self):
        self.env |= {
            "CLAUDE_CONFIG_DIR": str(self.home / ".claude"),
            "ANTHROPIC_BASE_URL": self.url.removesuffix("/v1"),
        }
        self.env |= dict.fromkeys(("DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER", "DISABLE_ERROR_REPORTING"), "1")
        for feature in ("NONESSENTIAL_TRAFFIC", "OFFICIAL_MARKETPLACE_AUTOINSTALL"):
            self.env[f"CLAUDE_CODE_DISABLE_{feature}"] = "1"

    async def _turn(self, prompt, resume):
        options = ("--model", self.model, "--output-format", "json", "--allowedTools", "Bash", *["--continue"] * resume)
        (*_, last) = await self._run(BIN / "claude", "-p", prompt, "--permission-mode", "default", *options)
        return Shown(error=last["result"]) if last["is_error"] else Shown(last["result"])


SDKS = (OpenaiPython, OpenaiNode, AgentsSdk, VercelAi, AnthropicPython, AnthropicNode)
CLIENTS = (*SDKS, LangChain, PydanticAi, Codex, Pi, Opencode, ClaudeCode)
