"""A Python interpreter inside a run, which makes whatever system calls a test sends it.

One run serves many tests, since starting one is slow under emulation.
"""

import json
import subprocess
from subprocess import PIPE

from support.agsh import PATIENCE, as_user
from support.processor import with_call_numbers

INSIDE = r"""
import ctypes, errno, fcntl, json, mmap, os, signal, socket, struct, sys, time
libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long

def syscall(*words):
    result = libc.syscall(*[ctypes.c_long(word) if isinstance(word, int) else word for word in words])
    if result == -1:
        raise OSError(ctypes.get_errno(), "syscall")
    return result

def read(path):
    with open(path) as file:
        return file.read()

def write(path, text="x"):
    with open(path, "w") as file:
        return file.write(text)

def spawn(*argv):
    return os.waitstatus_to_exitcode(os.waitpid(os.posix_spawn(argv[0], argv, os.environ), 0)[1])

def in_child(work):
    pid = os.fork()
    if pid == 0:
        try:
            work()
        except OSError as error:
            os._exit(error.errno)
        os._exit(0)
    if code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        raise OSError(code, "child")

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
for line in sys.stdin:
    statements, expression = json.loads(line)
    try:
        exec(statements)
        answer = {"value": eval(expression)}
    except OSError as error:
        answer = {"errno": errno.errorcode.get(error.errno, repr(error))}
    except Exception as error:
        answer = {"fault": repr(error)}
    print(json.dumps(answer, default=repr), file=answers, flush=True)
"""
COMMAND = ["/usr/bin/python3", "-SEBuc", INSIDE]
# The verbs, for the interpreter inside a run.
VERBS = """
import subprocess
def start(*argv): return subprocess.Popen(argv, stdin=-1, stdout=-1, text=True, bufsize=1)
def talk(process, message):
    print(json.dumps(message), file=process.stdin)
    return json.loads(process.stdout.readline())
def call(verb, arguments):
    meta = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}
    request = {"name": verb, "arguments": arguments, "_meta": meta}
    with start("agsh", "mcp") as mcp:
        return talk(mcp, {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": request})["result"]
"""


class Probe:
    def __init__(self, agsh, workspace, manifest):
        """The manifest must let /usr/bin/python3 run."""
        self.agsh = agsh
        self.workspace = workspace
        self.flags = agsh.flags(workspace, manifest)
        self.process = agsh.start("run", *self.flags, "--", *COMMAND)
        self.run_id = self.value("os.environ['AGSH_RUN_ID']")

    @classmethod
    def outside(cls, user):
        """The same interpreter, in no run."""
        probe = cls.__new__(cls)
        probe.process = subprocess.Popen(COMMAND, stdin=PIPE, stdout=PIPE, text=True, **as_user(user))
        return probe

    def begin(self, statements, expression="None"):
        self.process.stdin.write(json.dumps([with_call_numbers(statements), with_call_numbers(expression)]) + "\n")
        self.process.stdin.flush()

    def answer(self):
        line = self.process.stdout.readline()
        assert line, f"the run ended with {self.process.wait()}"
        answer = json.loads(line)
        assert "fault" not in answer, answer["fault"]
        return answer

    def attempt(self, statements):
        """Returns "ok", or the name of the errno."""
        self.begin(statements)
        return self.answer().get("errno", "ok")

    def value(self, expression, after=""):
        self.begin(after, expression)
        answer = self.answer()
        assert "value" in answer, answer["errno"]
        return answer["value"]

    def close(self):
        self.process.stdin.close()
        self.process.stdout.close()
        return self.process.wait(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def request(run, manifest):
    reply = run.value(f"call('request_capability', {{'manifest': {manifest!r}, 'reason': 'It is needed.'}})")
    assert not reply.get("isError"), reply
    return reply["structuredContent"]["id"]
