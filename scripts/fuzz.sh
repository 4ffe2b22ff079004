#!/usr/bin/env bash
# Usage: fuzz.sh [SECONDS [NAME...]]
# Runs the targets tests/fuzz/fuzz_NAME.c, or all of them, with libFuzzer under ASan and UBSan. With SECONDS,
# each runs that long, one at a time, on a corpus that is kept. Without, each makes a short run from its seeds.
source "$(dirname "$0")/common.sh"

build=build/fuzz
short_runs=10000
declare -A fewer_runs=([schema]=2000) # each of its runs compiles grammars and follows replies
seconds=${1:-}
names=("${@:2}")
[[ $seconds =~ ^[0-9]*$ ]] || die "usage: fuzz.sh [SECONDS [NAME...]]"
[[ ${#names[@]} -gt 0 ]] || mapfile -t names < <(find tests/fuzz -name 'fuzz_*.c' -printf '%f\n' | sed 's/^fuzz_//; s/\.c$//' | sort)

compiler=$(fuzz_compiler) || die "there is no Clang with libFuzzer; \`make fuzz\` installs one on Debian and Ubuntu"
CMAKE_FLAGS="${CMAKE_FLAGS:-} -DCMAKE_C_COMPILER=$compiler -DIDEM_FUZZ=ON -DIDEM_SANITIZE=address,undefined \
    -DIDEM_CUDA=OFF -DIDEM_AMD=OFF" scripts/build.sh "$build" "${names[@]/#/fuzz_}"

# The short strings in the parsers' sources are the words of their formats.
grep -rhoE '"[][A-Za-z0-9_.<>|/=:-]{2,48}"' --include='*.c' src/{cli,formats,grammar,model,server,text} | grep -v '\.h"$' |
    sort -u >"$build/words"

run() {
    local corpus=$build/corpus/$1 log=$build/$1.log amount=(-max_total_time="$seconds")
    if [[ -z $seconds ]]; then
        corpus=$build/short/$1 amount=(-seed=1 -runs="${fewer_runs[$1]:-$short_runs}")
        rm -rf "$corpus"
    fi
    mkdir -p "$corpus"
    if ! UBSAN_OPTIONS=print_stacktrace=1 "$build/tests/fuzz/fuzz_$1" --seeds="$corpus" "$corpus" "${amount[@]}" \
        -dict="$build/words" -max_len=12000 -timeout=60 -rss_limit_mb=2048 -close_fd_mask=2 -artifact_prefix="$build/$1-" &>"$log"; then
        grep -vE '^#[0-9]+\s' "$log" | cut -c-300 | tail -n 80 >&2
        die "fuzz_$1 found a fault; $log has the whole report"
    fi
    say "fuzz_$1: $(grep '^Done' "$log"), $(grep -o 'cov: [0-9]*' "$log" | tail -n 1)"
}

for name in "${names[@]}"; do run "$name"; done
