#!/usr/bin/env bash
# Prints the folder of llama.cpp's programs, installing conda-forge's CPU build in the user's cache if it is not there.
# Some tests compare with them, and skip unless they are on PATH.
source "$(dirname "$0")/common.sh"

version=9222
prefix=${XDG_CACHE_HOME:-$HOME/.cache}/idem/llama.cpp-$version

mkdir -p "$(dirname "$prefix")"
exec 9>"$prefix.lock"
flock 9
if [[ ! -e $prefix/complete ]]; then
    command -v micromamba >/dev/null || die "llama.cpp's programs are installed with micromamba, which is not on PATH"
    say "Installing llama.cpp $version from conda-forge into $prefix (once)"
    rm -rf "$prefix"
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "llama.cpp=$version=cpu*" >&2 ||
        die "could not install llama.cpp $version"
    touch "$prefix/complete"
fi
echo "$prefix/bin"
