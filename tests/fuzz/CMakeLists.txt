# Each fuzz_NAME.c is a target. With IDEM_FUZZ it is a libFuzzer program; otherwise it is a test of its seeds.
if(IDEM_FUZZ)
  set(driver mutate.c)
  set(driver_flags -fsanitize=fuzzer -Wl,--wrap=json_object_get)
  # Coverage of the kernels' loops would take most of the time, and no parser is among them.
  file(GLOB_RECURSE guiding_sources ${PROJECT_SOURCE_DIR}/src/*.c)
  list(FILTER guiding_sources EXCLUDE REGEX "/src/(backend|check)/|/src/base/(buffer|numerics|pool)\\.c$")
  set_property(SOURCE ${guiding_sources} DIRECTORY ${PROJECT_SOURCE_DIR} APPEND
               PROPERTY COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
  # No target calls the self-test, and optimizing it is a good part of the build.
  file(GLOB_RECURSE unused_sources ${PROJECT_SOURCE_DIR}/src/check/*.c)
  set_property(SOURCE ${unused_sources} DIRECTORY ${PROJECT_SOURCE_DIR} APPEND
               PROPERTY COMPILE_OPTIONS -O0 -fno-sanitize=all)
else()
  set(driver replay.c)
  add_library(fuzz_mutator OBJECT mutate.c) # so that the compiler's warnings and clang-tidy see it
endif()

add_library(fuzz_harness OBJECT harness.c use.c ${driver})
target_link_libraries(fuzz_harness PUBLIC test_support idem_front ${driver_flags})
add_custom_target(fuzzers)

file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz_*.c)
foreach(source ${fuzz_sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE fuzz_harness)
  add_dependencies(fuzzers ${name})
  if(NOT IDEM_FUZZ)
    add_test(NAME ${name} COMMAND ${name})
  endif()
endforeach()
