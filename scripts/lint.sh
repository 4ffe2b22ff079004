#!/usr/bin/env bash
# Runs every formatter's check and every linter, and fails at the end if any of them found something.
source "$(dirname "$0")/common.sh"

venv=$(scripts/venv.sh scripts/lint-requirements.txt)
# The clang tools' own launchers need pkg_resources, which Python 3.12 no longer brings.
PATH=$(printf '%s:' "$venv"/lib/python*/site-packages/clang_{format,tidy}/data/bin)$venv/bin:$PATH

# Prints the project's files whose names match an extended regular expression.
files() { find . \( -path ./build -o -name '.?*' \) -prune -o -type f -printf '%P\n' | grep -E "$1" | sort; }

check_c_format() { files '\.(c|h|cc|cu|cuh)$' | xargs -d '\n' clang-format --dry-run --Werror; }

# Every source that the host compiler builds, with its own flags; headers are checked through them.
check_c() {
    python -c 'import json, sys; print(*sorted({unit["file"] for unit in json.load(sys.stdin)}), sep="\n")' \
        <build/compile_commands.json | grep -vF "$PWD/build/" |
        xargs -d '\n' -n 1 -P "$(nproc)" clang-tidy -p build --quiet 2>&1 |
        sed -E '/^[0-9]+ warnings? generated\.$/d'
}

check_python_format() { ruff format --check .; }
check_python() { ruff check .; }
check_python_types() { files '\.py$' | sed '/^tests\//d' | xargs -d '\n' --no-run-if-empty mypy; }
check_shell() { shellcheck --external-sources --source-path=scripts scripts/*.sh .ci/run; }

configure build
failed=()
for check in check_c_format check_python_format check_python check_python_types check_shell check_c; do
    say "$check"
    "$check" || failed+=("$check")
done
[[ ${#failed[@]} -eq 0 ]] || die "failed: ${failed[*]}"
