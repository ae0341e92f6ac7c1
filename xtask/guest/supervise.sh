#!/bin/busybox sh
# shellcheck shell=dash
# PID 1 of the guest: runs the command, reports its status and powers off. A shell reaps orphans while it waits.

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
      1 | "$relay") ;;
      *) kill -KILL "${process#/proc/}" 2>/dev/null ;;
    esac
  done
  busybox usleep 20000
done

echo $status >/run/job/status
exec busybox poweroff -n -f
