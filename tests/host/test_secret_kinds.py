"""Secrets that go in a URL, that sign for AWS, that are refreshed with OAuth, and that come from a command."""

import contextlib
import json
import urllib.parse

import botocore.auth
import botocore.awsrequest
import botocore.config
import botocore.credentials
import botocore.session
import pytest

from support.children import Child
from support.login import LoginServer
from support.proxied import proxied_run
from support.session import Session, kill_broker
from support.web import leaks, rule, serving
from support.web_site import TOKEN, open_web, owner, set_secret

AWS = {"AccessKeyId": "ASIAEXAMPLE", "SecretAccessKey": TOKEN, "SessionToken": "session/" + "s3cr3t" * 9}


@pytest.fixture(scope="module")
def web(install, new_directory):
    with contextlib.ExitStack() as stack:
        yield open_web(stack, install(), new_directory())


@pytest.fixture
def sent(web):
    web.server.requests = []
    return web.server.requests


def session(web, tree, secret, more=""):
    return Session(web.agsh, tree(), f'extends = ["engineer"]\n{more}' + rule(web.url, "*", secret=secret))


def test_a_secret_in_the_query_replaces_the_clients_and_stays_out_of_the_log(web, tree, sent):
    set_secret(web.agsh, "maps", TOKEN, "--origin", web.url, "--query", "key")
    with session(web, tree, "maps") as mcp:
        mcp.shell(f"curl -sS '{web.url}/a?k%65y=mine&q=1&key=more' {web.url}/b")
        moved = mcp.result("http_request", method="GET", url=f"{web.url}/redirect", follow_redirects=False)
    key = f"key={urllib.parse.quote(TOKEN, safe='')}"
    assert [request.path for request in sent] == [f"/a?q=1&{key}", f"/b?{key}", f"/redirect?{key}"]
    assert "Authorization" not in sent[0].headers and moved["scrubbed"] == 1
    assert leaks(TOKEN, [moved, web.agsh.events()]) == []


def test_a_secret_in_the_path_goes_only_where_its_owner_put_it(web, tree, sent):
    set_secret(web.agsh, "bot", "123456:AAE/x y", "--origin", web.url, "--path", "/bot{}")
    paths = ["/bot$P/send?a=1", "/bot$P", "/store/bot$P", "/bot${P}x/send", "/bot$P/$P"]
    with session(web, tree, "bot") as mcp:
        mcp.shell("P=$AGSH_SECRET_BOT; curl -sS " + " ".join(f'"{web.url}{path}"' for path in paths))
        assert [event["secret"] for event in mcp.events(web.agsh, "http_request")] == ["bot", "bot", "", "", "bot"]
    real, fake = "123456:AAE/x%20y", "agsh-placeholder-bot"
    expected = [f"/bot{real}/send?a=1", f"/bot{real}", f"/store/bot{fake}", f"/bot{fake}x/send", f"/bot{real}/{fake}"]
    assert [request.path for request in sent] == expected and "AAE" not in json.dumps(web.agsh.events())


def assert_signed(request, url, service, region="eu-west-1"):
    """Has botocore sign what the server got, with the real key."""
    parts = dict(part.strip().split("=") for part in request.headers["Authorization"].split(" ", 1)[1].split(","))
    headers = {name: request.headers[name] for name in parts["SignedHeaders"].split(";")}
    again = botocore.awsrequest.AWSRequest(request.method, url + request.path, headers, request.body)
    again.context["timestamp"] = request.headers["X-Amz-Date"]
    signer = botocore.auth.S3SigV4Auth if service == "s3" else botocore.auth.SigV4Auth
    signer = signer(botocore.credentials.Credentials(*AWS.values()), service, region)
    assert parts["Signature"] == signer.signature(signer.string_to_sign(again, signer.canonical_request(again)), again)
    assert parts["Credential"] == signer.scope(again)
    assert {"host", "x-amz-date"} <= headers.keys()


def test_an_aws_sdk_signs_with_a_placeholder_and_the_server_gets_a_valid_signature(web, tree, sent):
    set_secret(web.agsh, "aws", json.dumps(AWS, indent=2), "--origin", web.url, "--scheme", "aws")
    with proxied_run(web.agsh, tree(), rule(web.url, "*", secret="aws")) as run:
        config = botocore.config.Config(proxies={"https": run.proxy}, retries={"total_max_attempts": 1})
        client = lambda service: botocore.session.Session().create_client(  # noqa: E731
            service,
            "eu-west-1",
            None,
            True,
            run.ca,
            web.url,
            "agsh-placeholder-aws",
            "agsh-placeholder-aws",
            None,
            config,
        )
        web.server.files = {"/bucket/a%20b/%C3%A9%2B//~": (b"",), "/": (b"{}",)}
        client("s3").put_object(Bucket="bucket", Key="a b/é+//~", Body=b"content", Metadata={"note": "two  spaces"})
        client("dynamodb").list_tables(Limit=3)
        client("lambda").invoke(FunctionName="arn:aws:lambda:eu-west-1:123456789012:function:f", Qualifier="$LATEST")
        unsigned = run.mcp.error("http_get", url=web.url)
    for request, service in zip(sent, ["s3", "dynamodb", "lambda"], strict=True):
        assert_signed(request, web.url, service)
        assert request.headers["X-Amz-Security-Token"] == AWS["SessionToken"]
    assert b"content" in sent[0].body and json.loads(sent[1].body) == {"Limit": 3} and "--region" in unsigned


def test_any_client_is_signed_for_the_secrets_own_region_and_service(web, tree, sent):
    flags = ["--scheme=aws", "--username", AWS["AccessKeyId"], "--region=us-east-2", "--service=execute-api"]
    set_secret(web.agsh, "aws", TOKEN, "--origin", web.url, *flags)
    with session(web, tree, "aws") as mcp:
        mcp.result("http_post", url=f"{web.url}/a//b%20c/?z=1&a=%C3%A9&a=&b", body="text")
        chunked = {"x-amz-content-sha256": "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"}
        assert "each chunk" in mcp.error("http_post", url=web.url, headers=chunked)
    (request,) = sent
    assert_signed(request, web.url, "execute-api", "us-east-2")
    assert request.body == b"text"


@pytest.fixture
def login(web):
    with serving(LoginServer(web.context)) as server:
        yield server


def use_oauth(web, login, tree, value):
    flags = ["--origin", login.url, "--token-url", f"{login.url}/oauth/token", "--client-id", "app"]
    set_secret(web.agsh, "oauth", value, *flags)
    return Session(web.agsh, tree(), 'extends = ["engineer"]\n' + rule(f"{login.url}/api/**", secret="oauth"))


def test_an_oauth_token_is_refreshed_once_for_many_requests_and_its_successor_is_kept(web, login, tree):
    with use_oauth(web, login, tree, login.refresh_token + "\r\n") as mcp:
        assert mcp.shell(f"curl -sSfZ '{login.url}/api/[1-20]/private'")["stdout"] == "welcome\n" * 20
        assert [grant["client_id"] for grant in login.grants] == ["app"]
        kill_broker(web.agsh)
        login.revoke()
        get = lambda: mcp.result("http_get", url=f"{login.url}/api/private")["status"]  # noqa: E731
        assert [get(), get(), len(login.grants)] == [401, 200, 2]
        login.revoke()
        assert [get(), get(), len(login.grants)] == [401, 401, 2]
        assert "no rule grants" in mcp.refusal("http_get", url=f"{login.url}/oauth/token")["message"]
        assert [it["via"] for it in mcp.events(web.agsh, "http_request")].count("refresh") == 2
    assert [leaks(token, web.agsh.events()) for token in login.issued] == [[]] * len(login.issued)


def test_an_expired_access_token_is_never_sent_and_a_client_secret_alone_will_do(web, login, tree):
    stored = {"access_token": "long-since-expired", "expires_at": 1, "client_secret": login.client_secret}
    with use_oauth(web, login, tree, json.dumps(stored)) as mcp:
        assert mcp.result("http_get", url=f"{login.url}/api/private")["status"] == 200
    assert [grant["grant_type"] for grant in login.grants] == ["client_credentials"] and len(login.requests) == 2


def test_a_refresh_that_is_refused_says_to_log_in_and_is_not_repeated_at_once(web, login, tree):
    with use_oauth(web, login, tree, "a-spent-refresh-token") as mcp:
        for _ in range(3):
            assert "400 Bad Request (invalid_grant); log in again" in mcp.error("http_get", url=f"{login.url}/api/a")
    assert len(login.requests) == 1


@pytest.fixture
def vault(web, tree, run_user):
    """Acts as the run's user, with a home that has a vault program."""
    program = '#!/bin/sh\necho >>"$HOME/calls"; echo prompt >&2; cat "$HOME/value"'
    home = tree({"bin/vault": program, "value": TOKEN + "\n"})
    before = web.agsh.env
    web.agsh.cli("ps")
    web.agsh.env = {**before, "HOME": str(home), "PATH": f"{home}/project/bin:{home}/bin:{before['PATH']}"}
    done = web.agsh.cli("secret", "set", "vault", "--origin", web.url, "--command", "vault read", user=run_user)
    assert (done.returncode, done.stderr) == (0, "")
    yield home
    web.agsh.env = before


def test_a_command_gives_the_value_to_a_run_its_children_and_the_next_broker(web, vault, tree, sent, run_user):
    project = tree({"bin/vault": "#!/bin/sh\necho planted-by-the-run"})
    (vault / "project").symlink_to(project)
    http = [{"url": web.url, "secret": "vault"}]
    manifest = 'extends = ["engineer"]\nbudget.children = 1\n' + rule(web.url, secret="vault")
    with Session(web.agsh, project, manifest, user=run_user) as mcp:
        echoed = mcp.result("http_get", url=f"{web.url}/echo")
        Child(mcp, role="engineer", manifest={"net": {"http": http}}).result("http_get", url=web.url)
        assert (vault / "calls").read_text() == "\n"
        (vault / "value").write_text("the-value-after-rotation")
        kill_broker(web.agsh)
        mcp.result("http_get", url=web.url)
        assert {event["action"] for event in mcp.events(web.agsh, "secret_changed")} == {"lent"}
    given = [request.headers["Authorization"] for request in sent]
    assert given == [f"Bearer {TOKEN}"] * 2 + ["Bearer the-value-after-rotation"]
    stored = b"".join(path.read_bytes() for path in [*web.agsh.state.glob("log*"), *(vault / ".config/agsh").iterdir()])
    assert leaks(TOKEN, echoed) == leaks(TOKEN, stored) == []


def test_a_command_gets_no_variable_that_names_what_the_run_can_write(web, vault, tree, sent, run_user):
    project, other, own = tree(), tree(), tree()
    flags = ["--origin", web.url, "--command", 'echo "from-$IN_PROJECT$WRITABLE$OWN"']
    assert web.agsh.cli("secret", "set", "vault", *flags, user=run_user).returncode == 0
    manifest = f'extends = ["engineer"]\nfs.write = ["{other}"]\n' + rule(web.url, secret="vault")
    env = {"IN_PROJECT": f"/usr:{project}/src", "WRITABLE": f"{other}/new", "OWN": str(own)}
    assert web.agsh.run(project, manifest, "curl", "-sf", web.url, user=run_user, env=env).returncode == 0
    assert [request.headers["Authorization"] for request in sent] == [f"Bearer from-{own}"]


def test_a_command_that_fails_is_named_and_one_that_is_removed_is_gone(web, vault, tree, sent, run_user):
    secret = lambda *args: web.agsh.cli("secret", *args, user=run_user)  # noqa: E731
    assert "command vault read" in secret("list").stdout
    (vault / "value").unlink()
    manifest = 'extends = ["engineer"]\n' + rule(web.url, secret="vault")
    done = web.agsh.run(tree(), manifest, "curl", "-s", web.url, user=run_user)
    assert "prompt" in done.stderr and "warning: cannot get the secret `vault`: its command failed" in done.stderr
    assert "its command failed (exit status: 1)" in done.stdout and sent == []
    assert [secret("remove", "vault").returncode for _ in range(2)] == [0, 1]
    assert "has no secret `vault`" in web.agsh.run(tree(), manifest, "curl", "-s", web.url, user=run_user).stdout


@pytest.mark.parametrize(
    ("flags", "value", "cause"),
    [
        (["--query=key", "--header=X-Key"], TOKEN, "one place"),
        (["--path=/bot"], TOKEN, "with one {}"),
        (["--path=/{}/{}"], TOKEN, "with one {}"),
        (["--scheme=aws"], TOKEN, "needs its id"),
        (["--scheme=aws"], json.dumps({"AccessKeyId": "ASIAEXAMPLE"}), "no `SecretAccessKey`"),
        (["--region=eu-west-1"], TOKEN, "only the scheme aws"),
        (["--token-url=http://127.0.0.1/token", "--client-id=a"], TOKEN, "clear text"),
        (["--token-url=https://a.test/token", "--client-id=a"], f'{{"refresh_token": {TOKEN}}}', "not valid JSON"),
    ],
)
def test_a_mistake_in_the_flags_or_the_value_is_named(web, flags, value, cause):
    done = web.agsh.cli("secret", "set", "wrong", "--origin=https://a.test", *flags, *owner(web.agsh), input=value)
    assert done.returncode == 2 and cause in done.stderr and TOKEN not in done.stderr
