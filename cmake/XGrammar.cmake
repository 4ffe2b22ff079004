# Structured output. scripts/xgrammar.sh builds XGrammar once for all build directories, and if it cannot, this build
# goes without. Sets IDEM_XGRAMMAR_FOLDER, and adds to the library's sources and libraries.
#
# The shim is compiled by a command of its own, so that C++ is no language of the project: the C compiler, which may be
# Clang or have sanitizers, still links everything.
set(IDEM_XGRAMMAR_FOLDER "")
if(IDEM_XGRAMMAR)
  execute_process(COMMAND ${PROJECT_SOURCE_DIR}/scripts/xgrammar.sh OUTPUT_VARIABLE IDEM_XGRAMMAR_FOLDER
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  if(NOT IDEM_XGRAMMAR_FOLDER)
    message(NOTICE "Building without structured output: XGrammar needs g++, python3-venv and PyPI. "
                   "`make CMAKE_FLAGS=-DIDEM_XGRAMMAR=ON` tries again.")
  endif()
endif()
if(NOT IDEM_XGRAMMAR_FOLDER)
  return()
endif()

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/scripts/xgrammar.sh
                                                               ${IDEM_XGRAMMAR_FOLDER}/complete)
file(STRINGS ${IDEM_XGRAMMAR_FOLDER}/complete xgrammar_version)
set(shim ${PROJECT_SOURCE_DIR}/src/grammar/xgrammar)
add_custom_command(
  OUTPUT xgrammar.o
  COMMAND g++ -std=c++17 -O1 -fPIC -fvisibility=hidden -Wall -Wextra "-DXGRAMMAR_VERSION=\"${xgrammar_version}\""
          -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src -isystem ${IDEM_XGRAMMAR_FOLDER}/include
          -c ${shim}.cc -o xgrammar.o
  DEPENDS ${shim}.cc ${shim}.h ${PROJECT_SOURCE_DIR}/src/base/error.h ${IDEM_XGRAMMAR_FOLDER}/complete
  VERBATIM)
add_custom_target(xgrammar_shim DEPENDS xgrammar.o)
add_dependencies(idem_objects xgrammar_shim)
list(APPEND library_objects ${PROJECT_BINARY_DIR}/xgrammar.o)
set_property(SOURCE src/grammar/absent.c APPEND PROPERTY COMPILE_DEFINITIONS IDEM_HAS_XGRAMMAR)

# ASan finds the C++ runtime that it wraps only in a shared library.
if(IDEM_SANITIZE)
  set(cxx_runtime libstdc++.so)
else()
  set(cxx_runtime libstdc++.a)
  set(cxx_link_options -static-libgcc -Wl,--gc-sections)
endif()
execute_process(COMMAND g++ -print-file-name=${cxx_runtime} OUTPUT_VARIABLE cxx_runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
foreach(libraries IDEM_STATIC_LIBRARIES IDEM_SHARED_LIBRARIES)
  list(PREPEND ${libraries} ${IDEM_XGRAMMAR_FOLDER}/libxgrammar.a ${cxx_runtime} ${cxx_link_options})
endforeach()
