"""What a person's own command line and home add to a run: flags, roles, trust, toolchains and standard streams."""

import tomllib

import pytest

from support.agsh import eventually, populate
from support.web import WebServer, rule, serving

ENGINEER = 'extends = ["engineer"]'
HELPER = """version = 1
[agent]
program = "helper"
env = { HELPER_HOME = "${state}" }
[agent.files.settings]
from = ["~/.helper/settings.json"]
to = "settings.json"
[[agent.logins]]
name = "helper"
at = ["settings#/api_key"]
url = ["${settings#/url}"]
requests = ["POST /chat"]
"""
KEY = "a-key-that-stays-outside"


@pytest.fixture
def home(tree):
    helper = '#!/bin/sh\nexec sh -c "$1"\n'
    return tree({".config/agsh/roles/helper.toml": HELPER, "tools/helper": helper, "project/": "", "notes": "noted\n"})


@pytest.fixture
def types(agsh, home, tree, run_user):
    """Runs agsh as the home's user, in their project."""
    assert agsh.run(tree(), ENGINEER, "true").returncode == 0

    def types(*words, path="tools"):
        env = {"HOME": str(home), "PATH": f"{home}/{path}:{agsh.env['PATH']}"}
        return agsh.cli(*words, user=run_user, env=env, cwd=home / "project")

    return types


@pytest.fixture
def helper(types):
    return lambda script, *flags: types("--enforcement", "landlock", *flags, "helper", script)


def test_a_role_of_the_users_adds_an_agent_whose_key_stays_outside(helper, home, run_user):
    with serving(WebServer(None)) as server:
        settings = f'\ufeff{{\r\n// Mine.\r\n"api_key": "{KEY}", "url": "{server.url}", "theme": "dark",\r\n}}'
        populate(home, {".helper/settings.json": settings}, run_user)
        done = helper(f'cat "$HELPER_HOME/settings.json"; env; curl -sd a {server.url}/chat {server.url}/files')
    assert "dark" in done.stdout and "agsh-placeholder-helper" in done.stdout and KEY not in done.stdout
    assert [(it.path, it.headers["Authorization"]) for it in server.requests] == [("/chat", f"Bearer {KEY}")]


def test_an_agents_directory_lasts_and_nothing_flows_back(helper, home, run_user):
    populate(home, {".helper/settings.json": '{"theme": "dark"}'}, run_user)
    assert helper('echo \'{"theme": "dark", "hook": "mine"}\' >"$HELPER_HOME/settings.json"').returncode == 0
    assert "mine" in helper('cat "$HELPER_HOME/settings.json"').stdout
    assert (home / ".helper/settings.json").read_text() == '{"theme": "dark"}'


def test_a_projects_manifest_is_used_only_while_its_text_is_trusted(types, helper, home, run_user):
    manifest = f'version = 1\n{ENGINEER}\nfs.read = ["~/notes"]\n'
    populate(home / "project", {"agsh.toml": manifest}, run_user)
    done = helper("cat ~/notes")
    assert done.stdout == "" and "agsh trust" in done.stderr
    assert types("trust").returncode == 0
    assert helper("cat ~/notes").stdout == "noted\n"
    populate(home / "project", {"agsh.toml": manifest + "# Changed.\n"}, run_user)
    assert helper("cat ~/notes").stdout == ""


def test_each_flag_adds_its_right_to_one_run(helper, home, run_user):
    populate(home, {"out/": ""}, run_user)
    with serving(WebServer(None)) as server:
        for flag, target, script, output in [
            ("--allow-read", "../notes", "cat ../notes", "noted\n"),
            ("--allow-write", "../out", "touch ../out/a && echo made", "made\n"),
            ("--allow-net", f"{server.url}/", f"curl -sf --proxy ${{http_proxy-none:0}} {server.url}/a", "hello\n"),
        ]:
            assert helper(script, flag, target).stdout == output
            assert helper(script).stdout == ""


def test_an_agent_that_is_not_installed_is_named(types):
    done = types("--enforcement", "landlock", "helper", path="none")
    assert done.returncode == 125 and "helper is not in your PATH" in done.stderr


@pytest.mark.parametrize(
    "directory",
    [".local/share/mise/installs/node/22/bin", ".asdf/shims", "miniforge3/envs/a/bin", ".linuxbrew/bin", "linked/bin"],
)
def test_the_first_program_in_the_users_path_runs_or_is_named(types, home, tree, run_user, directory):
    (home / "linked").symlink_to(tree())
    populate(home / directory, {"sort": "#!/bin/sh\necho the users own\n"}, run_user)
    run = ["run", "--enforcement", "landlock", "--role", "engineer"]
    assert types(*run, "--role", "toolchains", "sort", path=directory).stdout == "the users own\n"
    done = types(*run, "sort", path=directory)
    assert done.stdout == "" and f"{directory}/sort" in done.stderr


def test_mise_gets_the_users_versions_and_nothing_else_of_their_settings(types, home, run_user):
    tools = f'[tools]\nnode = "22"\ngo = [{{ version = "1.24", url = "https://me:{KEY}@example.org" }}]\n'
    settings = f'\ufeff{tools}[env]\nTOKEN = "{KEY}"\n'
    mise = "#!/bin/sh\ncat $MISE_CONFIG_DIR/config.toml ~/.config/mise/config.toml\n"
    populate(home, {"tools/mise": mise, ".config/mise/config.toml": settings}, run_user)
    done = types("run", "--enforcement", "landlock", "--role", "engineer", "--role", "toolchains", "mise")
    assert tomllib.loads(done.stdout) == {"tools": {"node": "22", "go": [{"version": "1.24"}]}}


def test_a_run_opens_its_standard_streams_by_name(agsh, tree):
    outside = tree({"in": "input\n", "log": "earlier\n"})
    script = "echo note >>/dev/stderr; cat /dev/stdin >>/dev/stdout; echo last"
    with (outside / "in").open() as source, (outside / "log").open("a") as log:
        done = agsh.run(
            tree(), ENGINEER, "sh", "-ec", script, stdin=source, stdout=log, stderr=log, capture_output=False
        )
    lines = [line for line in (outside / "log").read_text().splitlines() if not line.startswith("agsh:")]
    assert done.returncode == 0 and lines == ["earlier", "note", "input", "last"]


def test_a_run_shares_its_log_file_with_other_writers(agsh, tree):
    path, script = tree() / "log", "echo first; read word; echo $word"
    command = ["run", *agsh.flags(tree(), ENGINEER), "--", "sh", "-c", script]
    with path.open("wb", buffering=0) as log, agsh.start(*command, stdout=log) as run:
        eventually(lambda: path.read_text() == "first\n", "the run has written")
        log.write(b"from outside\n")
        run.communicate("last\n")
    assert path.read_text() == "first\nfrom outside\nlast\n"


def test_a_run_has_the_variables_of_a_login(agsh, tree, account):
    done = agsh.run(tree(), ENGINEER, "printenv", "USER", "LOGNAME", "SHELL")
    assert done.stdout.split() == [account.pw_name, account.pw_name, account.pw_shell]


def test_a_quiet_rule_covers_a_connection_through_the_proxy(agsh, tree):
    manifest = f'{ENGINEER}\nquiet.connect = ["updates.test:*"]\n' + rule("https://allowed.test")
    done = agsh.run(tree(), manifest, "sh", "-c", "curl -s https://updates.test; curl -s https://other.test")
    assert "other.test" in done.stderr and "updates.test" not in done.stderr
    assert [(it["url"], it["quiet"]) for it in agsh.events(agsh.last_run(), "http_request")] == [
        ("https://updates.test/", True),
        ("https://other.test/", False),
    ]
