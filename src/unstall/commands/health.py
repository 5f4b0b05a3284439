"""The image's health check: asks for /healthz at the address that the variables and the file give."""

import sys

import httpx

from unstall.config.errors import UsageError
from unstall.config.sources import Sources

if __name__ == "__main__":
    try:
        settings = Sources({}).settings()
        host = (settings.admin_host or settings.host).strip("[]")
        address = "127.0.0.1" if host in ("0.0.0.0", "::") else host
        url = httpx.URL(scheme="http", host=address, port=settings.admin_port or settings.port, path="/healthz")
        httpx.get(url, trust_env=False).raise_for_status()
    except (httpx.HTTPError, UsageError) as error:
        sys.exit(f"unhealthy: {error}")
