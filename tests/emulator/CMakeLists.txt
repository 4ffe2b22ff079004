# With LD_LIBRARY_PATH=build/emulator, `--device cuda` and `--device hip` run on the CPU. That folder holds the two
# stand-in drivers, and for each kind of card a library of its kernels.
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  message(STATUS "The GPU emulator needs x86-64: its tests will be skipped")
  return()
endif()

add_compile_options(-fno-strict-aliasing)
include_directories(${PROJECT_SOURCE_DIR}/tests)
link_libraries(Threads::Threads ${CMAKE_DL_LIBS} m)
add_link_options(LINKER:--no-undefined)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/emulator)
add_custom_target(emulator)

add_library(emulated_cards OBJECT cards.c queues.c)
add_library(emulated_lanes OBJECT instructions.c lanes.c)
set_source_files_properties(instructions.c rdna.c PROPERTIES COMPILE_OPTIONS -O3)
file(GLOB kernel_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/kernels/portable/*.c)

# NAME.so: the kernels in each of `types`, and the sources that follow, all compiled with `definitions`.
function(emulate_kernels name types definitions)
  add_library(emulated_${name} MODULE ${ARGN})
  target_link_libraries(emulated_${name} PRIVATE emulated_lanes)
  target_compile_definitions(emulated_${name} PRIVATE ${definitions})
  set_target_properties(emulated_${name} PROPERTIES PREFIX "" OUTPUT_NAME ${name})
  foreach(type ${types})
    string(COMPARE EQUAL ${type} f16 is_f16)
    add_library(emulated_${name}_${type} OBJECT ${kernel_sources})
    target_compile_definitions(emulated_${name}_${type} PRIVATE WAVE_F16=${is_f16} ${definitions})
    target_link_libraries(emulated_${name} PRIVATE emulated_${name}_${type})
  endforeach()
  add_dependencies(emulator emulated_${name})
endfunction()

add_library(stand_in_cuda SHARED cuda.c)
target_link_libraries(stand_in_cuda PRIVATE emulated_cards)
set_target_properties(stand_in_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
emulate_kernels(nvidia "bf16;f16" "")

add_library(stand_in_hip SHARED hip.c ${PROJECT_SOURCE_DIR}/src/backend/gpu/radeon.c)
target_link_libraries(stand_in_hip PRIVATE emulated_cards)
set_target_properties(stand_in_hip PROPERTIES OUTPUT_NAME amdhip64)
if(IDEM_AMD)
  foreach(rdna ${IDEM_RDNA})
    emulate_kernels(rdna${rdna} "${rdna${rdna}_types}" WAVE_RDNA=${rdna} rdna.c)
  endforeach()
endif()

add_dependencies(emulator stand_in_cuda stand_in_hip)
