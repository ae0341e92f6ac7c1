#!/bin/busybox sh
# shellcheck shell=dash
# PID 1 of the guest: runs the command, reports its status and powers off. A shell reaps orphans while it waits.

# Or systemd is PID 1, and starts this script again. None of the host's own units may start in the guest.
if [ $$ = 1 ] && [ "${guest_init:-}" = systemd ]; then
  busybox mount -t tmpfs -o mode=755 units /etc/systemd/system
  busybox rm -f /.dockerenv /usr/sbin/policy-rc.d /etc/fstab
  cd /etc/systemd/system || exit
  for unit in sysinit.target basic.target; do printf '[Unit]\nWants=systemd-journald.service\n' >$unit; done
  for unit in /usr/lib/systemd/system/sysinit.target.wants/* /usr/lib/systemd/system/basic.target.wants/*; do
    case $unit in *journald.service | *'*') ;; *) busybox ln -s /dev/null "${unit##*/}" ;; esac
  done
  printf '[Service]\nExecStart=/usr/bin/busybox sh /run/supervise.sh\nTasksMax=infinity\n' >command.service
  exec /usr/lib/systemd/systemd --unit=command.service
fi

# The port can be opened only once, so a pipe stands before it and /dev/stdout works as usual.
busybox mkfifo /run/output
busybox cat /run/output >"$(echo /dev/vport*p1)" &
relay=$!

busybox setsid env -i /bin/bash /run/job/command </dev/null >/run/output 2>&1
status=$?

# The relay has passed everything on once whatever the command left behind has let go of the pipe.
while kill -0 $relay 2>/dev/null; do
  for process in /proc/[0-9]*; do
    case ${process#/proc/} in
      1 | "$$" | "$relay") ;;
      *) kill -KILL "${process#/proc/}" 2>/dev/null ;;
    esac
  done
  busybox usleep 20000
done

echo $status >/run/job/status
exec busybox poweroff -n -f
