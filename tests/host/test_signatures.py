"""The log's signatures and the statements about runs, checked with the public key alone."""

import hashlib
import json
import shutil
import stat

import pytest

from support.agsh import eventually, populate
from support.attestation import predicate_of
from support.children import ask, decide
from support.fixtures import agsh_per_test  # noqa: F401
from support.log import sql
from support.repository import MANIFEST, Repository
from support.session import FILES, Session, kill_broker


def keys(agsh):
    return agsh.state.parent / "keys"


def run_twice(agsh, tree):
    """Returns the first event of the first run."""
    for word in ("first-word", "second"):
        assert agsh.run(tree(), MANIFEST, "echo", word).returncode == 0
        decide(agsh, "audit", "verify")
    return agsh.events(kind="run_started")[0]["seq"]


def rechain(agsh):
    """Makes the chain whole again, as someone who can write the file would."""
    link = bytes(32)
    for seq, body in sql(agsh, "SELECT seq, body FROM events ORDER BY seq"):
        link = hashlib.sha256(link + body).digest()
        sql(agsh, "UPDATE events SET hash = ? WHERE seq = ?", link, seq)
    sql(agsh, "UPDATE head SET seq = ?, hash = ?", seq, link)


def copy_of_log(agsh, directory):
    sql(agsh, "VACUUM INTO ?", str(directory / "copy.sqlite"))
    return directory / "copy.sqlite"


def test_a_runs_end_is_signed_unasked_and_signatures_go_on_through_restarts(agsh, tree):
    assert agsh.run(tree(), MANIFEST, "true").returncode == 0
    eventually(lambda: sql(agsh, "SELECT seq FROM events WHERE kind = 'head_signed'"), "the head is signed")
    [end], [signed] = agsh.events(kind="run_ended"), agsh.events(kind="head_signed")
    assert (signed["through_seq"], signed["through_hash"]) == (end["seq"], end["hash"])
    for restart in (kill_broker, type(agsh).stop):
        restart(agsh)
        assert agsh.run(tree(), MANIFEST, "true").returncode == 0
        report = json.loads(decide(agsh, "audit", "verify", "--json"))
        assert report["signed_through_seq"] >= agsh.events(kind="run_ended")[-1]["seq"]
    signatures = agsh.events(kind="head_signed")
    assert [it["previous_seq"] for it in signatures] == [0, *(it["through_seq"] for it in signatures[:-1])]


def test_a_copy_is_verified_with_the_public_key_alone(agsh, install, tree, new_directory):
    run_twice(agsh, tree)
    elsewhere, place = install(), new_directory()
    copy, key = copy_of_log(agsh, place), shutil.copy(keys(agsh) / "log.pub", place)
    assert "It is signed through" in decide(elsewhere, "audit", "verify", "--log", copy, "--key", key)
    assert elsewhere.services() == {}

    decide(elsewhere, "audit", "verify")
    done = elsewhere.cli("audit", "verify", "--log", copy, "--key", keys(elsewhere) / "log.pub")
    assert done.returncode == 1 and "another key" in done.stdout
    done = elsewhere.cli("audit", "verify", "--log", copy, "--key", populate(place, {"text": "hello"}) / "text")
    assert done.returncode == 2 and "not in PEM" in done.stderr


@pytest.mark.parametrize("forgery", ["edit", "edit and drop the signatures", "cut"])
def test_a_log_that_is_rewritten_with_a_whole_chain_is_found_out(agsh, tree, forgery):
    first = run_twice(agsh, tree)
    agsh.stop()
    if forgery != "cut":
        [(body,)] = sql(agsh, "SELECT body FROM events WHERE seq = ?", first)
        sql(agsh, "UPDATE events SET body = ? WHERE seq = ?", body.replace(b"first-word", b"other-word"), first)
    if forgery != "edit":
        sql(agsh, "DELETE FROM events WHERE seq >= (SELECT min(seq) FROM events WHERE kind = 'head_signed')")
    rechain(agsh)
    for _ in range(2):
        done = agsh.cli("audit", "verify")
        assert done.returncode == 1 and "signed" in done.stdout


def test_a_pruning_is_found_out_where_no_retention_was_set(agsh, tree, schema):
    run_twice(agsh, tree)
    agsh.stop()
    [(seq, link)] = sql(agsh, "SELECT seq, hash FROM head")
    pruning = {"through_seq": seq, "through_hash": link.hex(), "spared_sha256": hashlib.sha256().hexdigest()}
    body = schema[0].Event(seq=seq + 1, log_pruned=pruning).SerializeToString()
    link = hashlib.sha256(link + body).digest()
    sql(agsh, "DELETE FROM events")
    sql(agsh, "INSERT INTO events VALUES (?, '', 0, 'log_pruned', ?, ?)", seq + 1, body, link)
    sql(agsh, "UPDATE head SET seq = ?, hash = ?", seq + 1, link)
    done = agsh.cli("audit", "verify")
    assert done.returncode == 1 and "has no retention" in done.stdout


def test_no_run_reads_the_private_key(agsh, install, run_user):
    agsh = install(unprivileged=True)
    agsh.run_flags = agsh.run_flags[:2]
    home, flags = agsh.state.parent, {"user": run_user}
    workspace = populate(home / "work", {"a": ""}, run_user)
    manifest = f'extends = ["engineer"]\nfs.read = ["{home}"]'
    statuses = [agsh.run(workspace, manifest, "cat", name, **flags).returncode for name in ("a", "../keys/log.key")]
    assert statuses == [0, 1]
    assert stat.S_IMODE((keys(agsh) / "log.key").stat().st_mode) == 0o600
    agsh.stop()


def test_a_statement_is_verified_by_in_totos_own_libraries(agsh, tree, run_user):
    repository = Repository(agsh, tree(), run_user, "git init -q")
    repository.add(FILES)
    with Session(agsh, repository.path, MANIFEST, "--scope", "issue:7") as session:
        run_id = session.result("get_session")["run_id"]
        assert "has not ended yet" in agsh.cli("attest", run_id).stderr
        session.refusal("read_file", path="/etc/fstab")
        request = ask(session, {"net": {"http": [{"url": "https://api.test", "methods": ["GET"]}]}})["id"]
        decide(agsh, "approve", request)
        session.result("read_file", path="a")
        session.result("write_file", path="new", content="")
        assert session.shell("git add new && git commit -qm new")["exit_code"] == 0
    envelope, commit = json.loads(decide(agsh, "attest", run_id)), repository.outside("git rev-parse HEAD").strip()

    subjects, said = predicate_of(envelope, keys(agsh) / "log.pub")
    start, *_, end = agsh.events(run_id)
    assert subjects == [{"sha256": end["hash"]}, {"gitCommit": commit}]
    assert (said["manifest"]["sha256"], said["run"]["labels"]) == (start["manifest_sha256"], {"issue": "7"})
    assert (said["read"], said["changed"]) == ([f"{repository.path}/a"], [f"{repository.path}/new"])
    assert (said["denied"], said["commits"]) == (["read /etc/fstab"], [commit])
    assert [approval["id"] for approval in said["approvals"]] == [request]
    assert "landlock tier" in said["gaps"][0]

    forged = {**envelope, "payload": envelope["payload"][:-8] + "AAAA" + envelope["payload"][-4:]}
    with pytest.raises(Exception, match="threshold"):
        predicate_of(forged, keys(agsh) / "log.pub")
    assert "no start of a run" in agsh.cli("attest", "0" * 12).stderr
