"""`agsh init` gives a project that installs from its user's registry and passes its tests, with no denial shown."""

import json
import os
import shutil

import pytest

from support import registries
from support.agsh import populate
from support.web import WebServer, certify, leaks, serving

ECOSYSTEMS = [registries.python, registries.node, registries.rust, registries.go, registries.java]
SERVER = """
import http.server, subprocess, threading
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
browser = ["chromium", "--headless", "--no-sandbox", "--dump-dom", f"http://127.0.0.1:{server.server_port}/page.html"]
subprocess.run(browser, check=True)
"""


@pytest.fixture
def registry(person, request):
    ca, context = certify(populate(person.agsh.scratch / "tls", {}), "localhost")
    context = context if getattr(request, "param", "https") == "https" else None
    populate(person.agsh.config, {"host.toml": f'[egress]\nca_file = "{ca}"\n'})
    person.env["CURL_CA_BUNDLE"] = str(ca)
    with serving(WebServer(context)) as storage, serving(registries.Registry(context, storage)) as registry:
        yield registry
    (person.agsh.config / "host.toml").unlink()


@pytest.mark.parametrize(
    ("ecosystem", "registry"),
    [*((it, "https") for it in ECOSYSTEMS), (registries.node, "http"), (registries.go, "http")],
    indirect=["registry"],
)
def test_a_project_installs_from_a_private_registry_and_passes_its_tests(person, registry, ecosystem):
    project = ecosystem(registry)
    person.has(project.home, project.files)
    person.types("git init -q; agsh init")
    person.runs_unnoticed(project.script)
    assert [request for request in registry.storage.requests if request.headers["Authorization"]] == []

    kept = [path for top in [".cache/agsh", ".config/agsh", "project"] for path in (person.home / top).rglob("*")]
    assert leaks(registry.token, b"".join(path.read_bytes() for path in kept if path.is_file())) == []
    assert any(path.is_file() and ".cache/agsh" in str(path) for path in kept)
    # The token opens only the packages, and only for reading.
    own = registry.last_path
    status = "curl -so /dev/null -w '%{http_code} '"
    done = person.runs(
        f"{status} {registry.url}/admin/users; {status} -X PUT {registry.url}{own}; env; cat ~/.netrc ~/.npmrc"
    )
    assert done.stdout.startswith("403 403 ") and leaks(registry.token, done.stdout.encode()) == []


def test_a_projects_own_settings_choose_no_registry(person, registry):
    project = registries.node(registry)
    person.has(project.home, {**project.files, ".npmrc": "registry=https://elsewhere.test/\n"})
    person.env["NPM_CONFIG_GLOBALCONFIG"] = str(person.workspace / ".npmrc")
    rules = person.types("agsh init >/dev/null; agsh check --json agsh.toml")
    assert f"{registry.url}/team/npm/**" in rules and "elsewhere" not in rules


def test_asking_pip_runs_no_code_of_a_project(person, registry):
    project = registries.python(registry)
    planted = f"open('{person.home}/planted', 'w')"
    person.has(project.home, {**project.files, "sitecustomize.py": planted, "usercustomize.py": planted})
    # `pip install -e .` leaves such a file.
    site = person.types("cd /; python3 -m site --user-site").strip()
    person.has({f"{site}/project.pth": str(person.workspace)})
    person.has({"other/.git/": "", "other/.venv/pyvenv.cfg": "", "other/.venv/bin/curl": "#!/bin/sh\ntouch ~/planted"})
    person.env["PATH"] = f"{person.home}/other/.venv/bin:{person.env['PATH']}"
    assert f"{registry.url}/team/simple/**" in person.types("agsh init >/dev/null; agsh check --json agsh.toml")
    assert not (person.home / "planted").exists()
    person.types("python3 -c pass")
    assert (person.home / "planted").exists()


def test_a_redirect_to_a_login_form_gets_no_token(person, registry):
    project = registries.python(registry)
    registry.files["/team/simple/pip/"] = [b"", {"Location": "/admin/login"}, 302]
    registry.page("/admin/login", b"<form>", "text/html")
    person.has(project.home, project.files)
    rules = person.types("agsh init >/dev/null; agsh check --json agsh.toml")
    assert registry.last_path == "/admin/login" and "/team/simple/**" in rules and "/admin" not in rules


@pytest.mark.parametrize("has_proxy", [False, True])
def test_headless_chromium_loads_a_page_from_a_test_server(person, registry, has_proxy):
    if has_proxy:
        project = registries.node(registry)
        person.has(project.home, project.files)
    person.has(project={"serve.py": SERVER, "page.html": "<script>document.write(6 * 7)</script>"})
    person.types("agsh init")
    assert ">42<" in person.runs_unnoticed("python3 serve.py")


def test_pre_commit_checks_a_commit(person, registry):
    hook = {"id": "todo", "name": "no TODO", "language": "pygrep", "entry": "TODO"}
    config = json.dumps({"repos": [{"repo": "local", "hooks": [hook]}]})
    person.has(registries.python(registry).home, {".pre-commit-config.yaml": config})
    person.types("git init -q; git add .; git commit -qm Start; pre-commit install; agsh init")
    person.runs_unnoticed(
        "echo TODO >a; git add a; if git commit -m No; then exit 1; fi; echo done >a; git commit -am Yes"
    )


def test_husky_installs_and_checks_a_commit(person, registry):
    about = json.dumps({"scripts": {"prepare": "husky"}})
    shutil.copytree(f"{os.environ['AGSH_NODE_MODULES']}/husky", person.workspace / "node_modules/husky")
    files = {"package.json": about, ".husky/pre-commit": "! grep TODO a\n", ".gitignore": "node_modules\n"}
    person.has(registries.node(registry).home, files)
    person.types("mkdir node_modules/.bin; ln -s ../husky/bin.js node_modules/.bin/husky; git init -q; npm run prepare")
    person.types("git add .; git commit -qm Start; agsh init")
    person.runs_unnoticed("npm run prepare")
    person.runs_unnoticed(
        "echo TODO >a; git add a; if git commit -m No; then exit 1; fi; echo done >a; git commit -am Yes"
    )
