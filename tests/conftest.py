import contextlib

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
