#!/usr/bin/env bash
# Runs the tests that take minutes, or that need the packages of tests/long-requirements.txt.
source "$(dirname "$0")/common.sh"

scripts/build.sh build idem emulator draft_logits
venv=$(scripts/venv.sh tests/requirements.txt tests/long-requirements.txt)
"$venv/bin/python" -m pytest -m long -rPsfE
