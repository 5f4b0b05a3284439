"""What `unstall run` adds to a command: `python -m bench.startup`. Each run is paired with one without unstall."""

import os
import statistics
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PAIRS = 11
COMMANDS = {
    "exits at once": ["true"],
    "asks after a second": ["sh", "-c", 'sleep 1; curl -sf "$OPENAI_BASE_URL/models"'],
    "imports openai, then asks": [sys.executable, "-c", "import openai; openai.OpenAI().get('/models', cast_to=str)"],
    "asks at once": ["sh", "-c", 'curl -sf "$OPENAI_BASE_URL/models"'],
}


class Empty(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response_only(200)
        self.send_header("content-length", "0")
        self.end_headers()


def main() -> None:
    server = ThreadingHTTPServer(("127.0.0.1", 0), Empty)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/v1"
    variables = os.environ | {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "k", "no_proxy": "127.0.0.1"}

    def milliseconds(*command: str) -> float:
        began = time.perf_counter()
        subprocess.run(command, env=variables, check=True, capture_output=True)
        return (time.perf_counter() - began) * 1000

    run = (sys.executable, "-m", "unstall", "run", "--")
    for name, command in COMMANDS.items():
        added = [milliseconds(*run, *command) - milliseconds(*command) for _ in range(PAIRS)]
        print(f"{name}: median {statistics.median(added):.0f} ms, from {min(added):.0f} to {max(added):.0f}")


if __name__ == "__main__":
    main()
