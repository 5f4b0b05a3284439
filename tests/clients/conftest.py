import os
import socket

import pytest

from tests.clients.gateway import KEY, running_litellm
from tests.harness.upstream import Upstream


@pytest.fixture(scope="session")
def environment():
    """Makes the environment of a child: nothing of the user's, and a proxy that refuses all but loopback traffic."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        proxies = {"http_proxy": nowhere, "https_proxy": nowhere, "no_proxy": "127.0.0.1"}
        shared = {"PATH": os.environ["PATH"], "OPENAI_API_KEY": KEY, "ANTHROPIC_API_KEY": KEY, "DO_NOT_TRACK": "1"}
        shared |= proxies | {name.upper(): value for name, value in proxies.items()}
        yield lambda home: shared | {"HOME": str(home)}


@pytest.fixture(scope="session")
def litellm(tmp_path_factory, environment):
    home = tmp_path_factory.mktemp("litellm")
    with running_litellm(home, environment(home)) as gateway:
        yield gateway


@pytest.fixture
def gateway(request, path):
    return request.getfixturevalue("litellm") if path.startswith("litellm") else None


@pytest.fixture
async def upstream(gateway):
    upstream = await Upstream().start(port=gateway.upstream_port if gateway else 0)
    yield upstream
    await upstream.stop()


@pytest.fixture
def connect(kind, form, path, gateway, serve, environment, tmp_path):
    """Lays the path from a client to the upstream, with the given settings in every unstall on it."""

    async def connect(**settings):
        if gateway:
            settings["upstream"] = gateway.origin
        proxy = await serve(**settings)
        if path == "stacked":
            proxy = await serve(**settings, upstream=proxy.url)
        model = "bridged" if path == "litellm_bridge" else "m"
        return kind(form, f"{proxy.url}/v1", model, tmp_path, environment(tmp_path))

    return connect
