import contextlib
import ssl
import subprocess

import pytest
import uvloop
from hypothesis import settings as hypothesis_settings

from tests.harness.proxy import running_proxy
from tests.harness.upstream import Upstream, json_reply
from tests.harness.wires import WIRES
from unstall.config.settings import Settings

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis_settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True, scope="session")
def _without_the_users_own_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


@pytest.fixture(params=WIRES, ids=repr)
def wire(request):
    return request.param


@pytest.fixture(params=[wire for wire in WIRES if wire.streamed], ids=repr)
def streamed(request):
    return request.param


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    """The certificate of a CA that was made with no options, and a server's TLS context with one that it signed."""
    folder = tmp_path_factory.mktemp("tls")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    for rest in (
        "-subj /CN=ca -keyout ca.key -out ca.pem",
        "-subj /CN=server -keyout key.pem -out server.pem -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1",
    ):
        subprocess.run(f"{new} {rest}".split(), cwd=folder, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "server.pem", folder / "key.pem")
    return folder / "ca.pem", tls


@pytest.fixture
async def upstream():
    upstream = await Upstream().start()
    yield upstream
    await upstream.stop()


@pytest.fixture
async def other():
    """A second upstream, which answers anything."""
    other = await Upstream().start()
    other.respond = lambda _: other.replies.pop(0) if other.replies else json_reply({})
    yield other
    await other.stop()


@pytest.fixture
async def serve(upstream):
    """Starts a proxy before `upstream`, with the given settings."""
    async with contextlib.AsyncExitStack() as stack:

        async def serve(settings=None, **values):
            settings = settings or Settings(**{"upstream": f"{upstream.origin}/v1", "port": 0, **values})
            return await stack.enter_async_context(running_proxy(settings))

        yield serve


@pytest.fixture
async def proxy(serve):
    return await serve()
