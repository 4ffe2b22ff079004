#!/usr/bin/env bash
# Usage: test.sh DIRECTORY
# Builds everything there, then runs the unit tests and the end-to-end tests.
source "$(dirname "$0")/common.sh"

build=$1
jobs=$(nproc)
# A sanitizer would exit with 1, which is just what a test of bad input expects.
export ASAN_OPTIONS=exitcode=99 UBSAN_OPTIONS=exitcode=99:print_stacktrace=1

# The first install of torch takes minutes, so it runs beside the build and the unit tests.
# In a process group of its own, all of it can be stopped if they fail.
setsid scripts/venv.sh tests/requirements.txt >/dev/null &
installer=$!
trap 'kill -- "-$installer" 2>/dev/null || true' EXIT

scripts/build.sh "$build" all
ctest --test-dir "$build" --parallel "$jobs" --output-on-failure --no-tests=error
# CTest counts a program as passed though cmocka skipped some of its tests.
grep --text -E '^\[ +SKIPPED +\] [a-z_0-9]+$' "$build/Testing/Temporary/LastTest.log" | sort -u || true

wait "$installer"
trap - EXIT
venv=$(scripts/venv.sh tests/requirements.txt)

# Each worker imports torch and makes its own models, so more than a few gain nothing.
IDEM_BUILD=$build "$venv/bin/python" -m pytest --quiet --numprocesses "$((jobs < 4 ? jobs : 4))" --dist loadfile
