#!/usr/bin/env bash
# Usage: deps.sh [--python | --fuzz | --package]
# Installs the system packages that the build cannot find; with an option, those of the tests, fuzzers or packages too.
# It looks for the things themselves rather than for packages, so it accepts them from any source.
source "$(dirname "$0")/common.sh"

has_program() { command -v "$1" >/dev/null; }
has_header() { echo "#include <$1>" | "${CC:-cc}" -E -x c - &>/dev/null; }
has_certificates() { [[ -s /etc/ssl/certs/ca-certificates.crt ]] || ! has_program apt-get; }
has_venv() { python3 -c 'import ensurepip, venv' &>/dev/null; }

# need PACKAGE TEST...: PACKAGE is missing unless TEST succeeds.
need() { "${@:2}" || missing+=("$1"); }

# Before its first update, apt knows of no package at all.
offered() { [[ -n $(apt-cache madison "$1") || -z $(apt-cache madison bash) ]]; }
can_install() { has_program apt-get && { [[ $EUID -eq 0 ]] || has_program sudo; }; }
# The same for what the build can do without: it is missing only where it can be installed.
want() { if ! "${@:2}" && can_install && offered "$1"; then missing+=("$1"); fi; }

find_missing() {
    missing=()
    need gcc has_program "${CC:-cc}"
    need libc6-dev has_header stdio.h
    need cmake has_program cmake
    need ninja-build has_program ninja
    need libjansson-dev has_header jansson.h
    need libpcre2-dev has_header pcre2posix.h
    need libutf8proc-dev has_header utf8proc.h
    need libxxhash-dev has_header xxhash.h
    need libssl-dev has_header openssl/sha.h
    need libjpeg-dev has_header jconfig.h
    need libpng-dev has_header png.h
    need libwebp-dev has_header webp/demux.h
    need libgif-dev has_header gif_lib.h
    need libcurl4-openssl-dev has_header curl/curl.h
    need libedit-dev has_header histedit.h
    need libevent-dev has_header event2/http.h
    need libcmocka-dev has_header cmocka.h
    need ca-certificates has_certificates
    if has_program nvcc || has_program "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc"; then need g++ has_program g++; fi
    if [[ ${1:-} == --package || ${1:-} == --python ]] && has_program apt-get; then
        need dpkg-dev has_program dpkg-shlibdeps
        need file has_program file
    fi
    if [[ ${1:-} == --python ]]; then
        need pkg-config has_program pkg-config
        want chromium has_program chromium
    fi
    if [[ ${CMAKE_FLAGS:-} != *IDEM_AMD=OFF* ]]; then
        want clang-19 has_program clang-19
        want lld-19 has_program ld.lld-19
        if [[ ${1:-} == --python ]]; then want llvm-19 has_program llvm-objdump-19; fi
    fi
    if [[ ${CMAKE_FLAGS:-} != *IDEM_XGRAMMAR=OFF* ]]; then
        want g++ has_program g++
        want python3-venv has_venv
    fi
    if [[ ${1:-} == --fuzz ]] && ! fuzz_compiler >/dev/null; then missing+=(clang-19 libclang-rt-19-dev); fi
    if [[ ${1:-} == --python ]]; then need python3-venv has_venv; fi
}

find_missing "$@"
[[ ${#missing[@]} -gt 0 ]] || exit 0

has_program apt-get ||
    die "install your system's counterparts of these Debian packages, then try again: ${missing[*]}"
as_root=()
if [[ $EUID -ne 0 ]]; then
    has_program sudo || die "there is no sudo; as root, run: apt-get update && apt-get install ${missing[*]}"
    as_root=(sudo)
fi

say "Installing with ${as_root[*]:+sudo }apt-get: ${missing[*]}"
# A machine that has just started often runs its own updates, so wait for the lock.
apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
"${apt[@]}" update || say "Some package lists could not be updated; going on with the others"
find_missing "$@"
"${apt[@]}" install --no-install-recommends "${missing[@]}" >/dev/null ||
    die "apt-get could not install: ${missing[*]}"

find_missing "$@"
[[ ${#missing[@]} -eq 0 ]] || die "installed, but still not usable (check PATH and CC): ${missing[*]}"
