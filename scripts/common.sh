# shellcheck shell=bash
# Sourced first by every script: stops at the first failure and moves to the root of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

say() { printf '==> %s\n' "$*" >&2; }

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

# Prints the first Clang that has libFuzzer, or fails.
fuzz_compiler() {
    local compiler
    for compiler in clang-19 clang; do
        if "$compiler" -fsanitize=fuzzer,address -x c - -o /dev/null <<<'int LLVMFuzzerTestOneInput;' &>/dev/null; then
            echo "$compiler"
            return
        fi
    done
    return 1
}

# Configures the build directory $1, unless that has been done and CMAKE_FLAGS asks for nothing.
configure() {
    local flags
    read -ra flags <<<"${CMAKE_FLAGS:-}"
    if [[ ! -e $1/compile_commands.json || ${#flags[@]} -gt 0 ]]; then
        CMAKE_GENERATOR=Ninja cmake -S . -B "$1" "${flags[@]}"
    fi
}
