#!/bin/sh
# Cargo calls this in place of rustc, and it builds unit tests without optimization. That takes a quarter of the time,
# and they still link the optimized libraries that the binaries use. A Cargo profile would build those a second time.
case " $* " in
  *" --test "*) exec "$@" -Copt-level=0 ;;
  *) exec "$@" ;;
esac
