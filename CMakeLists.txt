cmake_minimum_required(VERSION 3.22)
file(STRINGS include/idem.h version_line REGEX "define IDEM_VERSION")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(idem VERSION ${version} LANGUAGES C
        DESCRIPTION "Inference engine whose logits depend only on the tokens before them")

option(IDEM_CUDA "Compile and embed the NVIDIA kernels if nvcc is found" ON)
option(IDEM_AMD "Compile and embed the AMD kernels if clang-19 is found, and emulate them in tests" ON)
option(IDEM_TESTS "Build the tests and the GPU emulator" ${PROJECT_IS_TOP_LEVEL})
option(IDEM_WERROR "Treat warnings as errors" OFF)
option(IDEM_FUZZ "Link the targets of tests/fuzz with libFuzzer, which needs Clang" OFF)
set(IDEM_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# No contraction: a fused multiply-add happens where the source says fmaf, and nowhere else.
add_compile_options(-Wall -Wextra -Wshadow -ffp-contract=off -fno-math-errno)
add_compile_definitions(_GNU_SOURCE)
include_directories(include src kernels)
if(IDEM_WERROR)
  add_compile_options(-Werror)
endif()
if(IDEM_SANITIZE)
  add_compile_options(-fsanitize=${IDEM_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${IDEM_SANITIZE})
endif()

include(cmake/Dependencies.cmake)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
file(GLOB_RECURSE front_sources CONFIGURE_DEPENDS src/cli/*.c src/server/*.c)
list(REMOVE_ITEM library_sources ${front_sources})
add_library(idem_objects OBJECT ${library_sources})
include(cmake/Kernels.cmake)
include(cmake/AmdKernels.cmake)

# The executable and the unit tests link everything statically, so that they need only glibc.
add_library(idem_static STATIC $<TARGET_OBJECTS:idem_objects>)
target_link_libraries(idem_static PUBLIC ${IDEM_STATIC_LIBRARIES})

add_library(idem_shared SHARED $<TARGET_OBJECTS:idem_objects>)
target_link_libraries(idem_shared PRIVATE ${IDEM_SHARED_LIBRARIES})
set_target_properties(idem_shared PROPERTIES OUTPUT_NAME idem EXPORT_NAME idem VERSION ${PROJECT_VERSION}
                                             SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_include_directories(idem_shared INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_options(idem_shared PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/packaging/libidem.map)
add_library(idem::idem ALIAS idem_shared)

# The front ends are a library too, so that tests can call their parsers.
list(FILTER front_sources EXCLUDE REGEX "/src/cli/main\\.c$")
add_library(idem_front STATIC ${front_sources})
target_link_libraries(idem_front PUBLIC idem_static ${IDEM_CLI_LIBRARIES} ${IDEM_SERVER_LIBRARIES})
add_executable(idem src/cli/main.c)
target_link_libraries(idem PRIVATE idem_front)

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/Install.cmake)
endif()

if(IDEM_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_executable(kernel_times bench/programs/kernel_times.c)
  target_link_libraries(kernel_times PRIVATE idem_static)
  add_executable(bench_long bench/programs/long_prompts.c)
  target_link_libraries(bench_long PRIVATE idem_static)
  add_executable(bench_offload bench/programs/offload.c)
  target_link_libraries(bench_offload PRIVATE idem_static)
  add_executable(bench_cache bench/programs/cache.c)
  target_link_libraries(bench_cache PRIVATE idem_static)
endif()
