"""Settings from flags, variables and a file, as people really type and save them."""

import os
import re
from pathlib import Path

import pytest

from unstall.config.errors import UsageError
from unstall.config.settings import TABLES, Settings
from unstall.config.sources import load, load_one

URL = "http://127.0.0.1:8000/v1"


@pytest.fixture
def given(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.upper().startswith("UNSTALL_")]:
        monkeypatch.delenv(name)

    def given(file=None, flags=None, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"UNSTALL_{name}", value)
        if file is not None:
            (tmp_path / "u.toml").write_bytes(file if isinstance(file, bytes) else file.encode())
            monkeypatch.setenv("UNSTALL_CONFIG", str(tmp_path / "u.toml"))
        return load({"upstream": URL} if flags is None else flags)

    return given


def test_flags_beat_variables_and_variables_beat_the_file(given):
    file = f'upstream = "{URL}"\nport = 1\nmax_retries = 1\ncarry_chars = 1'
    settings = given(file, {"port": "3", "mode": None}, PORT="2", MAX_RETRIES="2")
    assert (settings.port, settings.max_retries, settings.carry_chars, settings.host) == (3, 2, 1, "127.0.0.1")


@pytest.mark.parametrize("order", [1, -1])
def test_the_most_particular_table_wins_and_inherits_the_rest(given, order):
    tables = ['[models."*"]\nmax_retries = 1\nnudge = "Go."', '[models."gpt-5.1*"]\nmax_retries = 4']
    settings = given("\n".join(["carry_chars = 7", *tables[::order]]))
    policy = settings.policy("GPT-5.1-mini")
    assert (policy.max_retries, policy.nudge, policy.carry_chars, settings.policy("x").max_retries) == (4, "Go.", 7, 1)


@pytest.mark.parametrize(
    "typed",
    [
        f"{URL}/",
        f" {URL} \r",
        f'"{URL}"',
        f"{URL}/chat/completions",
        f"{URL}/responses/",
        f"{URL}/messages",
        URL.upper(),
        f"{URL[:-3]}//v1//",
    ],
)
def test_an_upstream_as_people_paste_it(given, typed):
    assert given(flags={}, UPSTREAM=typed).upstream == URL


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("MODE", " Observe ", "observe"),
        ("MAX_RETRIES", " 3 ", 3),
        ("MAX_RETRIES", "", 2),
        ("RECOVER_EMPTY", "Yes ", True),
        *(("STEPS_AFTER_CAP", typed, ("think_less", "nudge")) for typed in ("Think-Less, NUDGE,", "think_less nudge")),
        ("STEPS_AFTER_CAP", '["think_less", "nudge"]', ("think_less", "nudge")),
        *(("STEPS_AFTER_STOP", typed, ()) for typed in ("", "[]", "none")),
        ("SILENT_AFTER_TOOLS", "'send_*, Reply'", ("send_*", "Reply")),
        *(("RECOVERY_TIMEOUT", typed, 90) for typed in ("90", "90s", "90 S", "1.5m", "90 seconds", "90000ms")),
        *(("MAX_REQUEST_BYTES", typed, 8 * 2**20) for typed in ("8MB", "8 mb", "8MiB", "8Mi", "8M", "8388608")),
        ("THINKING_OFF", '{"think": false}', {"think": False}),
        ("NUDGE", '"Go" on, {now}', '"Go" on, {now}'),
        ("LOG_LEVEL", "DEBUG", "debug"),
    ],
)
def test_a_variable_as_people_type_it(given, name, typed, value):
    assert getattr(given(**{name: typed}), name.lower()) == value


@pytest.mark.parametrize(
    "sources",
    [
        {"flags": {"upstream": [URL, "My-B=http://b/v1?k=1"]}},
        {"flags": {"upstream": [f" '{URL}' ", 'my-b = "http://b/v1/responses?k=1"']}},
        {"flags": {}, "UPSTREAM": f"{URL}, my-b=http://b/v1?k=1"},
        {"flags": {}, "UPSTREAM": f"my-b=http://b/v1?k=1 {URL}"},
        {"file": '[Upstreams.My-B]\nURL = "http://b/v1/?k=1"'},
        {"file": '[upstreams]\nmy-b = "http://b/v1?k=1"'},
        {"flags": {}, "file": f'upstream = ["{URL}", "my-b=http://b/v1?k=1"]'},
    ],
)
def test_named_upstreams_as_people_give_them(given, sources):
    urls = {name: own.upstream for name, own in given(**sources).by_upstream().items()}
    assert urls == {"default": URL, "my-b": "http://b/v1?k=1"}


def test_the_doctor_picks_an_upstream_by_its_name(given):
    given("[upstreams]\na = 'http://a'\nb = 'http://b'")
    assert [load_one({"upstream": each}).upstream for each in ("B", "c=http://c", URL)] == ["http://b", "http://c", URL]
    with pytest.raises(UsageError, match="or a or b"):
        load_one({})


def test_a_models_table_beats_an_upstreams_which_beats_the_rest(given):
    file = "carry_chars = 1\n[upstreams.b]\nurl = 'http://old'\nmax_retries = 3\n[models.m]\nmax_retries = 4"
    own = given(file, {"upstream": ["b=http://new"], "max_retries": "1"}).by_upstream()["b"]
    assert (own.upstream, own.carry_chars, own.max_retries, own.policy("m").max_retries) == ("http://new", 1, 3, 4)


@pytest.mark.parametrize("sources", [{"flags": {"mode": "OFF"}}, {"flags": {}, "MODE": "off"}])
def test_mode_off_from_outside_the_file_switches_off_every_table(given, sources):
    file = "[upstreams.b]\nurl = 'http://b'\nmode = 'recover'\n[models.m]\nmode = 'recover'"
    own = given(file, **sources).by_upstream()["b"]
    assert (own.highest_mode, own.policy("m").mode) == ("off", "off")


@pytest.mark.parametrize(("xdg", "port"), [("{}/xdg", 1), ("", 2), (".", 2), ("{}/empty", 8484)])
def test_the_users_own_file_is_read_and_none_in_the_working_directory(given, tmp_path, monkeypatch, xdg, port):
    for number, folder in enumerate(("xdg", "home/.config", "clone", "clone/.config"), 1):
        (tmp_path / folder / "unstall").mkdir(parents=True)
        (tmp_path / folder / "unstall/config.toml").write_text(f"port = {number}")
    monkeypatch.chdir(tmp_path / "clone")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", xdg.format(tmp_path))
    assert (given().port, given(file="").port) == (port, 8484)


def test_a_file_saved_on_windows(given):
    settings = given('\ufeffMax-Retries = 3\r\nnudge = """Caf\u00e9\r\nnow"""\r\n[Models."m"]\r\nMODE = "OFF"\r\n')
    assert (settings.max_retries, settings.nudge, settings.policy("m").mode) == (3, "Caf\u00e9\nnow", "off")


def test_the_variables_of_a_kubernetes_service_do_not_stop_the_start(given):
    links = {"PORT": "tcp://10.0.0.1:80", "ADMIN_PORT": "tcp://10.0.0.2:9", "PORT_80_TCP": "tcp://10.0.0.1:80"}
    links |= {"SERVICE_HOST": "10.0.0.1", "SERVICE_PORT": "80", "SERVICE_PORT_HTTP": "80", "ADMIN_SERVICE_PORT": "9"}
    links |= {"PORT_80_TCP_ADDR": "10.0.0.1", "PORT_80_TCP_PORT": "80", "PORT_80_TCP_PROTO": "tcp"}
    settings = given(**links)
    assert (settings.port, settings.admin_port) == (8484, None)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({"flags": {}}, "upstream is not set"),
        ({"flags": {"upstream": "localhost:8000"}}, "--upstream: must be a URL that starts with http://"),
        ({"flags": {"upstream": "http://host:port/v1"}}, "--upstream: Port could not"),
        (
            {"flags": {"upstream": "http://me:secret@host"}},
            "must not hold a user or a password: each client's own key is sent on$",
        ),
        ({"flags": {"upstream": "http://localhost:8484/v1"}}, "unstall's own address"),
        ({"flags": {"upstream": URL, "config": "nowhere.toml"}}, "cannot read nowhere.toml: No such file"),
        ({"flags": {"upstream": [URL, "http://b"]}}, "--upstream: only one upstream can be without a name"),
        ({"flags": {"upstream": ["b=http://a", "B=http://b"]}}, "the name b is given twice"),
        ({"flags": {"upstream": ["a+b=http://a"]}}, "an upstream's name is up to 64 letters"),
        ({"flags": {"upstream": ["b=http://localhost:8484"]}}, "upstream b: .*own address"),
        ({"file": "[upstreams.default]\nurl = 'http://b'"}, 'upstreams."default" in .*choose another$'),
        ({"file": "[upstreams.b]\nmode = 'off'"}, 'upstreams."b".url in .*: is not set'),
        ({"file": "[upstreams.b]\nurl = 'b/v1?key=k'"}, "must be a URL .*/v1$"),
        ({"file": "[upstreams.b]\nurl = 'http://b'\nport = 1"}, "cannot be set for one upstream"),
        ({"file": "[upstream.b]\nurl = 'http://b'"}, r"write \[upstreams.NAME\]"),
        ({"file": "[upstreams.b]\nurl = 'http://b'\nsteps_after_cap = 'fallback'"}, "upstream b: .*fallback_model"),
        ({"MAX_RETRYS": "1"}, r"UNSTALL_MAX_RETRYS: unknown setting; did you mean max_retries\?"),
        ({"MAX_RETRIES": "6"}, "UNSTALL_MAX_RETRIES: should be less than or equal to 5, not '6'"),
        ({"STEPS_AFTER_CAP": "nudge, pray"}, "UNSTALL_STEPS_AFTER_CAP: should be 'resend', .* not 'pray'"),
        ({"STEPS_AFTER_CAP": "fallback"}, "needs fallback_model"),
        ({"RECOVERY_TIMEOUT": "5 weeks"}, "UNSTALL_RECOVERY_TIMEOUT: give seconds"),
        ({"RECOVERY_TIMEOUT": "nan"}, "UNSTALL_RECOVERY_TIMEOUT"),
        ({"THINKING_OFF": "off"}, "UNSTALL_THINKING_OFF: must be a JSON object"),
        ({"CA_FILE": __file__}, "UNSTALL_CA_FILE: .* no PEM certificate"),
        ({"ADMIN_PORT": "8484"}, "admin_port must differ"),
        ({"file": "mode = recover"}, "u.toml is not valid TOML.*line 1"),
        ({"file": "mode = 'off'".encode("utf-16")}, "u.toml is not UTF-8"),
        ({"file": "mode = 'off'\nMODE = 'recover'"}, "mode is set twice"),
        ({"file": "nudge = ' '"}, "nudge in .*u.toml: must not be blank"),
        ({"file": "max_retries = true"}, "max_retries in .*u.toml: should be a number"),
        ({"file": "[models.m]\nretries = 1"}, 'models."m".retries in .*did you mean max_retries'),
        ({"file": "[models.m]\nport = 1"}, "cannot be set for one model"),
        ({"file": "[models.gpt-5.1]\nmode = 'off'"}, "needs quotes"),
        ({"file": "[models.m]\nsteps_after_stop = ['fallback']"}, "needs fallback_model for 'm'"),
        ({"file": "[models.m]\nthinking_off = {at = 2027-01-02}"}, "thinking_off in .*must be a JSON object"),
    ],
)
def test_a_mistake_stops_the_start_with_a_line_that_names_it(given, sources, message):
    with pytest.raises(UsageError, match=message) as raised:
        given(**sources)
    assert "\n" not in str(raised.value)


def test_the_manual_lists_every_setting_and_no_other():
    manual = (Path(__file__).parent.parent / "docs" / "settings.md").read_text()
    assert set(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE)) == set(Settings.model_fields) - set(TABLES)
