#!/usr/bin/env bash
# Usage: wheel.sh DIRECTORY
# Builds the wheel of idem-llm there, with the shared libraries that libidem.so needs inside it.
source "$(dirname "$0")/common.sh"

venv=$(scripts/venv.sh scripts/wheel-requirements.txt)
plain=$(mktemp --directory)
trap 'rm -rf "$plain"' EXIT
"$venv/bin/pip" wheel --no-deps --disable-pip-version-check --wheel-dir "$plain" .
PATH=$venv/bin:$PATH auditwheel repair --wheel-dir "$1" "$plain"/*.whl
