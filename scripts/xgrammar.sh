#!/usr/bin/env bash
# Prints the folder that holds XGrammar's archive, headers and notices, building it from PyPI's source if there is none.
# It lives in the user's cache, named by the source, the flags and the compiler, so all builds share it.
source "$(dirname "$0")/common.sh"

unset PYTHONPATH # with which pip isolates a build of idem-llm, and would hide the packages of the environment below

version=0.2.9
sha256=87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90
compiler=g++
# With XGRAMMAR_LOG_CUSTOMIZE, src/grammar/xgrammar.cc receives what the library would print.
flags=(-std=c++17 -O2 -w -fPIC -fvisibility=hidden -ffunction-sections -fdata-sections -DNDEBUG
    -DXGRAMMAR_LOG_CUSTOMIZE=1 -DXGRAMMAR_ENABLE_CPPTRACE=0 -DXGRAMMAR_ENABLE_INTERNAL_CHECK=0)

command -v "$compiler" >/dev/null || die "XGrammar needs $compiler"
key=$(echo "$sha256 ${flags[*]} $("$compiler" -dumpmachine) $("$compiler" -dumpfullversion)" | sha256sum)
folder=${XDG_CACHE_HOME:-$HOME/.cache}/idem/xgrammar-$version-${key:0:12}

fetch() {
    python3 -m venv "$1/venv"
    echo "xgrammar==$version --hash=sha256:$sha256" >"$1/requirements.txt"
    "$1/venv/bin/pip" download --quiet --no-cache-dir --disable-pip-version-check --no-deps --no-binary xgrammar \
        --require-hashes --requirement "$1/requirements.txt" --dest "$1" >&2 || die "could not fetch XGrammar $version"
    tar -xf "$1/xgrammar-$version.tar.gz" -C "$1" --strip-components=1
}

build() (
    cd "$1"
    find cpp -name '*.cc' -not -path 'cpp/tvm_ffi/*' | sort |
        xargs -P "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" -I {} "$compiler" "${flags[@]}" -Iinclude \
            -I3rdparty/picojson -I3rdparty/dlpack/include -c {} -o {}.o || die "could not compile XGrammar"
    find cpp -name '*.o' | sort | xargs ar rcsD ../libxgrammar.a
    mkdir ../include ../notices
    cp -r include/xgrammar 3rdparty/dlpack/include/dlpack ../include
    cat NOTICE LICENSE >../notices/xgrammar
    cp 3rdparty/dlpack/LICENSE ../notices/dlpack
    sed '/\*\//q' 3rdparty/picojson/picojson.h >../notices/picojson
)

if [[ ! -e $folder/complete ]]; then
    mkdir -p "$(dirname "$folder")"
    exec 9>"$folder.lock"
    flock 9
fi
if [[ ! -e $folder/complete ]]; then
    say "Building XGrammar $version from PyPI into $folder (once; a few minutes)"
    rm -rf "$folder"
    mkdir -p "$folder/source"
    fetch "$folder/source"
    build "$folder/source"
    rm -rf "$folder/source"
    echo "$version" >"$folder/complete"
    say "Built XGrammar in $SECONDS s"
fi
echo "$folder"
