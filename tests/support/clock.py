"""Steps the wall clock of one installation's services with libfaketime. No other process's clock changes."""

import subprocess
from pathlib import Path

from support.agsh import populate
from support.human_door import Daemon

MINUTE, HOUR, DAY, YEAR = 60, 3600, 86_400, 365 * 86_400

# The enforcer starts the broker with a clean environment. This library puts libfaketime's variables back for it.
PASS_ON = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <spawn.h>
#include <string.h>
#include <unistd.h>

static char *variables[64] = {VARIABLES};

static char *const *environment_for(char *const argv[], char *const given[]) {
    if (argv[1] || strcmp(argv[0], "agsh-broker")) return given;
    char **next = variables + sizeof((char *[]){VARIABLES}) / sizeof(char *);
    while ((*next++ = *given++)) {}
    return variables;
}

int execvp(const char *file, char *const argv[]) { return execvpe(file, argv, environment_for(argv, environ)); }

int posix_spawnp(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *attributes, char *const argv[], char *const given[]) {
    __typeof__(posix_spawnp) *real = dlsym(RTLD_NEXT, "posix_spawnp");
    return real(pid, file, actions, attributes, argv, environment_for(argv, given));
}

/* libfaketime would leave two files in /dev/shm for each process that is killed. It works without them. */
void *sem_open() { return 0; }
"""


class Clock:
    """The wall clock of the enforcer and of each broker. Monotonic clocks, commands and runs keep the real time.

    with Clock(installation) as clock:
        clock.set(YEAR)
    """

    def __init__(self, agsh, *daemon_flags):
        self.agsh, self.daemon_flags, self.daemon = agsh, daemon_flags, None
        directory = populate(agsh.scratch / "clock", {})
        self.file, library = directory / "offset", directory / "pass_on.so"
        [faketime] = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
        self.variables = {
            "LD_PRELOAD": f"{library} {faketime}",
            "FAKETIME_TIMESTAMP_FILE": str(self.file),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
        }
        listed = ",".join(f'"{name}={value}"' for name, value in self.variables.items())
        build = ["cc", "-shared", "-fPIC", f"-DVARIABLES={listed}", "-o", library, "-x", "c", "-"]
        subprocess.run(build, input=PASS_ON, text=True, check=True)
        self.set(0)

    def set(self, seconds):
        """Puts the clock that far ahead of the real time, or behind it. It runs on from there."""
        draft = self.file.with_suffix(".new")
        draft.write_text(f"{seconds:+d}\n")
        draft.chmod(0o644)
        draft.replace(self.file)

    def start(self):
        """Starts the services on this clock. Any other command would start them on the real one."""
        plain = self.agsh.env
        self.agsh.env = {**plain, **self.variables}
        try:
            self.daemon = Daemon(self.agsh, *self.daemon_flags)
        finally:
            self.agsh.env = plain

    def stop(self):
        self.daemon.__exit__()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
