"""What is installed, from this build, from its packages and from a clone, works outside the checkout."""

import json
import os
import platform
import re
import shutil
import subprocess

import pytest
from conftest import BUILD, ROOT, SANITIZED

pytestmark = pytest.mark.skipif(SANITIZED, reason="a build with sanitizers is not for installing")

TEXT = "The quick brown fox"
PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(user C)
{}
add_executable(score score.c)
target_link_libraries(score PRIVATE idem::idem)
"""


def run(*command, cwd="/", stdin="", **env):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        input=stdin,
        capture_output=True,
        text=True,
        env=os.environ | {name: str(value) for name, value in env.items()},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def score(executable, model):
    line = run(executable, "score", "-m", model, "--device", "cpu", stdin=json.dumps({"text": TEXT}))
    return json.loads(line)["logprobs"][1:]


@pytest.fixture(scope="module")
def model(models):
    return models("qwen3_5").directory


@pytest.fixture(scope="module")
def expected(model):
    return score(BUILD / "idem", model)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Installed in one place and then moved, which leaves no absolute path right."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def assert_example_works(program, model, expected, **env):
    total, text = run(program, model, TEXT, CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="-1", **env).split(
        "\t"
    )
    assert text == TEXT + "\n" and float(total) == pytest.approx(sum(expected), abs=1e-4)


def assert_prefix_works(prefix, folder, model, expected):
    assert score(prefix / "bin/idem", model) == expected
    (pc_file,) = prefix.rglob("idem.pc")
    flags = run("pkg-config", "--cflags", "--libs", "idem", PKG_CONFIG_PATH=pc_file.parent).split()
    run("cc", prefix / "share/doc/idem/examples/score.c", *flags, "-o", folder / "score")
    assert_example_works(folder / "score", model, expected, LD_LIBRARY_PATH=pc_file.parents[1])


def build_project(folder, finding, *options):
    (folder / "CMakeLists.txt").write_text(PROJECT.format(finding))
    shutil.copy(ROOT / "examples/score.c", folder)
    run("cmake", "-G", "Ninja", "-S", folder, "-B", folder / "build", *options)
    run("cmake", "--build", folder / "build")
    return folder / "build/score"


def test_an_install(prefix, tmp_path, model, expected):
    assert_prefix_works(prefix, tmp_path, model, expected)
    for path in [prefix / "bin/idem", *prefix.rglob("libidem.so")]:
        assert not re.search("RPATH|RUNPATH", run("readelf", "--dynamic", path))


def test_the_cmake_package(prefix, tmp_path, model, expected):
    version = run(prefix / "bin/idem", "--version").split()[1]
    program = build_project(
        tmp_path, f"find_package(idem {version} REQUIRED)", f"-DCMAKE_PREFIX_PATH={prefix}"
    )
    assert_example_works(program, model, expected)


def test_the_library_exports_the_header_and_nothing_else(prefix):
    (library,) = prefix.rglob("libidem.so")
    exported = {line.split()[-1] for line in run("nm", "--dynamic", "--defined-only", library).splitlines()}
    header = run("cc", "-E", "-P", prefix / "include/idem.h")
    assert exported == set(re.findall(r"\b(idem_\w+)\(", header))
    assert not re.search("libevent|libedit|libcurl|libcuda", run("readelf", "--dynamic", library))


# Ubuntu 22.04's versions of what the packages may depend on.
UBUNTU_22_04 = {
    "libc6": (2, 35),
    "libjansson4": (2, 13, 1),
    "libpcre2-8-0": (10, 39),
    "libpng16-16": (1, 6, 37),
    "libssl3": (3, 0, 2),
    "libutf8proc2": (2, 7, 0),
    "libxxhash0": (0, 8, 1),
}


def numbers(version):
    return tuple(map(int, re.findall(r"\d+", version)))


needs_old_glibc = pytest.mark.skipif(
    numbers(platform.libc_ver()[1]) > (2, 36),
    reason="packages for Ubuntu 22.04 are built on Debian 12 or on it",
)


@needs_old_glibc
@pytest.mark.parametrize("name", ["idem", "libidem.so"])
def test_the_symbols_are_in_ubuntu_22_04(name):
    symbols = [line.split()[-1] for line in run("nm", "-D", "--undefined-only", BUILD / name).splitlines()]
    glibc = {symbol: numbers(symbol.split("@")[1]) for symbol in symbols if "@GLIBC_" in symbol}
    assert glibc and [symbol for symbol, version in glibc.items() if version > UBUNTU_22_04["libc6"]] == []
    added_in_jansson_2_14 = (
        "json_object_getn",
        "json_object_setn",
        "json_object_deln",
        "json_object_iter_key_len",
    )
    assert [symbol for symbol in symbols if symbol.startswith(added_in_jansson_2_14)] == []
    needed = re.findall(r"NEEDED.*\[(.+?)\.so", run("readelf", "--dynamic", BUILD / name))
    allowed = ["libc", "libm", "ld-linux"]
    if name == "libidem.so":
        allowed += ["libjansson", "libpcre2-8", "libutf8proc", "libxxhash", "libcrypto", "libpng16", "libz"]
    assert {re.sub("^ld-linux.*", "ld-linux", library) for library in needed} <= set(allowed)


def test_the_man_page_has_every_option(prefix, idem):
    page = (prefix / "share/man/man1/idem.1").read_text().replace("\\-", "-")
    commands = re.findall(r"^  ([a-z]+) ", idem("--help").stdout, re.M)
    assert "score" in commands
    for command in commands:
        assert f'.SS "idem {command} ' in page
        for option in re.findall(r"^  (?:-., )?(--[a-z-]+)", idem(command, "--help").stdout, re.M):
            assert f"{option}\\fR" in page


def make_package(generator, folder, pattern):
    run("cpack", "--config", BUILD / "CPackConfig.cmake", "-G", generator, "-B", folder / "out", cwd=folder)
    (package,) = (folder / "out").glob(pattern)
    return package


def test_the_tarball(tmp_path, model, expected):
    run("tar", "-xf", make_package("TGZ", tmp_path, "*.tar.gz"), cwd=tmp_path)
    (prefix,) = tmp_path.glob("idem-*")
    assert_prefix_works(prefix, tmp_path, model, expected)


@pytest.fixture(scope="module")
def deb(tmp_path_factory):
    if not shutil.which("dpkg-shlibdeps"):
        pytest.skip("a .deb needs Debian's tools")
    return make_package("DEB", tmp_path_factory.mktemp("deb"), "*.deb")


def test_the_deb(deb, tmp_path, model, expected):
    depends = run("dpkg-deb", "--field", deb, "Depends")
    assert all(name in depends for name in ("libc6", "libjansson", "libutf8proc", "libcurl4"))
    run("dpkg-deb", "--extract", deb, tmp_path / "root")
    assert_prefix_works(tmp_path / "root/usr", tmp_path, model, expected)
    assert [path.name for path in (tmp_path / "root").iterdir()] == ["usr"]


@needs_old_glibc
def test_the_deb_asks_for_no_more_than_ubuntu_22_04_has(deb):
    least = re.findall(r"(\S+) \(>= (.+?)\)", run("dpkg-deb", "--field", deb, "Depends"))
    assert (
        least and [(name, version) for name, version in least if numbers(version) > UBUNTU_22_04[name]] == []
    )


# These two build the last commit from nothing.
WITHOUT_GPUS = ["-DIDEM_CUDA=OFF", "-DIDEM_AMD=OFF"]


@pytest.mark.long
def test_an_install_from_a_git_url(tmp_path, model, expected):
    clone, prefix = tmp_path / "clone", tmp_path / "prefix"
    run("git", "clone", "--depth=1", ROOT.as_uri(), clone)
    run("make", "install", f"PREFIX={prefix}", f"CMAKE_FLAGS={' '.join(WITHOUT_GPUS)}", cwd=clone)
    shutil.rmtree(clone)
    assert_prefix_works(prefix, tmp_path, model, expected)


@pytest.mark.long
def test_a_project_that_fetches_it(tmp_path, model, expected):
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    finding = f"""include(FetchContent)
        FetchContent_Declare(idem GIT_REPOSITORY {ROOT.as_uri()} GIT_TAG {commit})
        FetchContent_MakeAvailable(idem)"""
    assert_example_works(build_project(tmp_path, finding, *WITHOUT_GPUS), model, expected)
