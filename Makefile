# A front for CMake; docs/guide/building.md describes the targets. Each installs what it is missing.
# Options for CMake go in CMAKE_FLAGS, as in `make CMAKE_FLAGS=-DIDEM_CUDA=OFF`.
export CMAKE_FLAGS
PREFIX ?= /usr/local

.PHONY: all install package wheel deps emulator test test-long lint sanitize fuzz demo clean
.NOTPARALLEL:

all:
	@scripts/deps.sh
	@scripts/build.sh build idem idem_shared idem_man

install: all
	cmake --install build --prefix "$(PREFIX)"

package: all
	@scripts/deps.sh --package
	@cmake -S . -B build >/dev/null # finds Debian's tools if they have just been installed
	cpack --config build/CPackConfig.cmake

wheel: deps
	@scripts/wheel.sh build/packages

deps:
	@scripts/deps.sh --python

emulator: all
	@scripts/build.sh build emulator

test: deps
	@scripts/test.sh build

test-long: deps
	@scripts/test-long.sh

lint: deps
	@scripts/lint.sh

sanitize: deps
	@CMAKE_FLAGS="$$CMAKE_FLAGS -DIDEM_SANITIZE=address,undefined -DIDEM_CUDA=OFF -DIDEM_AMD_CLANG=OFF" \
		scripts/test.sh build/asan

fuzz:
	@scripts/deps.sh --fuzz
	@scripts/fuzz.sh

demo: all
	@scripts/demo.sh

clean:
	rm -rf build
