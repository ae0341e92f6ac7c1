"""One session that calls every verb. A test fails if there is a verb that this leaves out."""

import os
import re
from pathlib import Path

from support.session import MANIFEST
from support.web import rule

SLOW = "echo working; sleep 0.3"
ADD_UP = [{"tool": "list_dir", "args": {"path": "sub"}}, {"tool": "for_each", "subtool": "read_file"}, ".[].size"]


def manifest(web, user):
    """Gives every verb that a manifest can name, so that the run lists the whole registry."""
    table = Path(os.environ["AGSH_REPO"], "agsh-user/crates/policy/src/model/verbs.rs").read_text()
    verbs = re.findall(r'\("(\w+)", \d, Needs::', table)
    return f"""verbs = {verbs}
{MANIFEST}
messages = {{ send = ["{user}"], receive = ["{user}"] }}
net.connect = ["127.0.0.1:{web.plain.port}"]
{rule(f"{web.url}/api/**", ["GET", "POST", "PUT"], secret="api")}"""


def calls(web, user):
    """Each is a verb, its arguments, and some fields of its result. "$name" is a field of an earlier result."""
    url = f"{web.url}/api/a"
    return [
        ("get_capabilities", {}, {"enforcement": "landlock"}),
        ("get_session", {}, {"env": []}),
        ("make_dir", {"path": "new"}, {"created": True}),
        ("write_file", {"path": "new/x", "content": "one é"}, {"size": 6}),
        ("edit_file", {"path": "new/x", "edits": [{"old": "one", "new": "two"}]}, {"replacements": 1}),
        ("move_path", {"path": "new/x", "to": "new/y"}, {}),
        ("file_info", {"path": "new/y"}, {"kind": "file", "size": 6}),
        ("read_file", {"path": "new/y"}, {"content": "two é"}),
        ("read_file", {"path": ".env"}, {"isError": True, "operation": "read"}),
        ("search_text", {"pattern": "two"}, {"skipped": 2}),
        ("find_files", {"glob": "y"}, {"skipped": 1}),
        ("read_file", {"path": "$handle"}, {"failed": 0}),
        ("list_dir", {}, {}),
        ("get_result", {"handle": "$handle", "field": "entries/2/name"}, {"value": "a"}),
        ("remove_path", {"path": "new", "recursive": True}, {"removed": 2}),
        ("write_file", {"path": "z", "content": ""}, {"size": 0}),
        ("list_changes", {}, {}),
        ("undo_changes", {"paths": ["z"]}, {}),
        ("pipeline", {"pipeline": ADD_UP}, {"result": 5}),
        ("set_cwd", {"path": "sub"}, {}),
        ("set_env", {"name": "A", "value": "1"}, {"set": True}),
        (
            "exec_command",
            {"argv": ["sh", "-c", f"{SLOW}; cat b; exit $A"]},
            {"exit_code": 1, "stdout": "working\ninner"},
        ),
        ("start_job", {"argv": ["cat"]}, {"job_id": "j1"}),
        ("write_job", {"job_id": "$job_id", "input": "hi"}, {"written": 2}),
        ("get_job", {"job_id": "$job_id", "until": "hi", "wait_seconds": 50}, {"output": "hi", "running": True}),
        ("kill_process", {"job_id": "$job_id"}, {"running": False}),
        ("list_jobs", {}, {"jobs": [{"job_id": "j1", "command": "cat", "running": False, "exit_code": 143}]}),
        ("report", {"text": "Halfway."}, {}),
        ("get_history", {"limit": 1}, {"more": True}),
        ("get_secret", {"name": "api"}, {"origins": [web.url]}),
        ("http_get", {"url": url}, {"status": 200, "body": "hello\n"}),
        ("http_post", {"url": url, "body": {"a": 1}}, {"status": 200}),
        ("http_request", {"method": "PUT", "url": url, "body": "a"}, {"status": 200}),
        ("open_socket", {"address": f"127.0.0.1:{web.plain.port}"}, {}),
        ("socket_send", {"socket": "$socket", "data": "GET / HTTP/1.0\r\n\r\n"}, {"size": 18}),
        ("socket_receive", {"socket": "$socket"}, {}),
        ("close_socket", {"socket": "$socket"}, {"closed": True}),
        ("send_message", {"to": user, "run_id": "$run_id", "text": "A note."}, {}),
        ("read_messages", {}, {}),
        ("request_capability", {"manifest": {"net": {"http": [{"url": web.url}]}}, "reason": "More."}, {}),
        ("get_request", {"id": "$id"}, {"status": "pending"}),
        ("grant_child", {"id": "$id"}, {"isError": True}),
        ("spawn_agent", {"argv": ["echo", "done"], "role": "engineer"}, {}),
        ("wait_agent", {"run_id": "$run_id"}, {"running": False, "exit_code": 0, "output": "done\n"}),
    ]
