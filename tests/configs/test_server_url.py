"""What `bench` and `data.server` send beside the prompts, as mock servers record it."""

import pytest

from drafthead.configs.sections.data import ServerSettings
from drafthead.data.regenerate.openai_client import Endpoint
from drafthead.errors import InputError
from support import mock_server
from support.mock_server import MockServer

FOREIGN = {
    "OPENAI_API_KEY": "foreign-key",
    "OPENAI_ADMIN_KEY": "foreign-admin",
    "OPENAI_ORG_ID": "foreign-organisation",
    "OPENAI_PROJECT_ID": "foreign-project",
    "OPENAI_WEBHOOK_SECRET": "foreign-webhook",
    "OPENAI_CUSTOM_HEADERS": "X-Gateway: foreign-gateway\nauthorization: Bearer foreign-header\nUser-Agent: foreign",
    "AZURE_OPENAI_API_KEY": "foreign-azure",
}
SIDES = ["baseline", "candidate", "server"]


@pytest.fixture
def received(monkeypatch):
    """The headers of every request to any mock server, whatever its method and path."""
    requests = []
    parse = mock_server._Handler.parse_request

    def record(handler):
        parsed = parse(handler)
        requests.append(handler.headers)
        return parsed

    monkeypatch.setattr(mock_server._Handler, "parse_request", record)
    return requests


@pytest.fixture
def call(cli, tmp_path, monkeypatch):
    """Call a server as one side of `bench` or as `data.server`, and return what the user is told of a failure."""
    for side in SIDES:
        monkeypatch.delenv(f"DRAFTHEAD_{side.upper()}_API_KEY", raising=False)
    (tmp_path / "loose.yaml").write_text("error_rate: 1%")

    def regenerate(url):
        try:
            with Endpoint(ServerSettings(url=url)) as endpoint:
                endpoint.list_models()
                endpoint.post("/chat/completions", {"messages": [{"content": "Hello"}]}, dict)
        except InputError as error:
            return f"{error.cause} {error.cure}"

    def call(side, url):
        if side == "server":
            return regenerate(url)
        small = ["--limit=2", "--concurrency=1", "--repeats=3", "--guardrails", tmp_path / "loose.yaml"]
        return cli("bench", f"--{side}={url}", *small, "--output", tmp_path / "out").err

    return call


@pytest.mark.parametrize("side_key", [None, "own-key"])
@pytest.mark.parametrize("side", SIDES)
def test_only_the_sides_own_key_is_sent(call, received, side, side_key, monkeypatch, tmp_path):
    for name, value in FOREIGN.items():
        monkeypatch.setenv(name, value)
    for other in set(SIDES) - {side}:
        monkeypatch.setenv(f"DRAFTHEAD_{other.upper()}_API_KEY", "foreign-side")
    if side_key:
        monkeypatch.setenv(f"DRAFTHEAD_{side.upper()}_API_KEY", side_key)
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login foreign password foreign\n")
    monkeypatch.setenv("NETRC", str(tmp_path / ".netrc"))

    with MockServer(fault=lambda number: 401 if side == "server" else None) as server:
        call(side, server.url)

    assert server.paths >= {"/v1/models", "/v1/chat/completions"}
    assert {tuple(headers.get_all("Authorization")) for headers in received} == {(f"Bearer {side_key or 'EMPTY'}",)}
    assert not [str(headers) for headers in received if "foreign" in str(headers)]


@pytest.mark.parametrize("side", ["candidate", "server"])
def test_no_request_goes_to_a_proxy_or_follows_a_redirect(call, side, monkeypatch):
    with MockServer() as other, MockServer(fault=lambda number: 307, redirect_to=other.url) as server:
        for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert "HTTP 307" in call(side, server.url)
    assert server.seen
    assert not other.paths


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("side", SIDES)
def test_a_denial_stops_at_once_and_names_the_variable(call, side, status):
    with MockServer(fault=lambda number: status) as server:
        message = call(side, server.url)
    assert "denies access" in message
    assert f"DRAFTHEAD_{side.upper()}_API_KEY" in message
    assert len(server.seen) <= 3


def test_a_key_that_expires_during_a_run_is_named_too(call):
    with MockServer(fault=lambda number: 401 if number > 10 else None) as server:
        assert "DRAFTHEAD_CANDIDATE_API_KEY" in call("candidate", server.url)
