# Compiles each portable kernel file for each Radeon generation and 16-bit type, and embeds the code objects in
# idem_objects. It needs clang and lld, and no ROCm. A generation is compiled once, for the first of its targets
# below; src/backend/gpu/device/radeon.h says why that code serves the others.
set(IDEM_RDNA "2;3;4" CACHE STRING "The Radeon generations to compile and to emulate")
set(rdna2_targets gfx1030 gfx1031 gfx1032)
set(rdna3_targets gfx1102 gfx1100 gfx1101 gfx1103 gfx1150 gfx1151)
set(rdna4_targets gfx1200 gfx1201)
set(rdna2_types f16)
set(rdna3_types bf16 f16)
set(rdna4_types bf16 f16)

if(IDEM_AMD)
  find_program(IDEM_AMD_CLANG clang-19)
  find_program(IDEM_AMD_LLD ld.lld-19)
endif()
if(NOT IDEM_AMD OR NOT IDEM_AMD_CLANG OR NOT IDEM_AMD_LLD)
  message(NOTICE "idem: building without AMD kernels (they need clang-19, lld-19 and IDEM_AMD=ON)")
  return()
endif()

set(clang_flags -x hip --offload-device-only --no-gpu-bundle-output -nogpuinc -nogpulib -mcode-object-version=5
                -fuse-cuid=none -std=c++17 -O3 -ffp-contract=off -fno-strict-aliasing -fno-slp-vectorize
                -I${PROJECT_SOURCE_DIR}/kernels -I${PROJECT_SOURCE_DIR}/src)
if(IDEM_WERROR)
  list(APPEND clang_flags -Werror)
endif()
file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS kernels/portable/*.c)

add_executable(sgpr_waits cmake/sgpr_waits.c)
add_executable(retarget cmake/retarget.c src/backend/gpu/device/radeon.c)

set(image_directory ${PROJECT_BINARY_DIR}/kernels/amd)
set(images "")
set(image_list "")
foreach(rdna ${IDEM_RDNA})
  list(GET rdna${rdna}_targets 0 compiled_target)
  foreach(source ${kernel_files})
    get_filename_component(module ${source} NAME_WE)
    foreach(type ${rdna${rdna}_types})
      string(COMPARE EQUAL ${type} f16 is_f16)
      set(stem ${image_directory}/${module}_${type})
      list(TRANSFORM rdna${rdna}_targets REPLACE ".+" "${stem}.\\0.co" OUTPUT_VARIABLE objects)
      list(GET objects 0 image)
      set(compile ${IDEM_AMD_CLANG} ${clang_flags} --offload-arch=${compiled_target} -DWAVE_RDNA=${rdna}
                  -DWAVE_F16=${is_f16} -MD -MF ${image}.d -MT ${image} ${source})
      if(rdna EQUAL 4)
        # Short branches get half their reach, since the waits lengthen the code that they span.
        list(APPEND compile -mllvm -amdgpu-s-branch-bits=15 -S -o ${stem}.raw.s
             COMMAND sgpr_waits ${stem}.raw.s ${stem}.s
             COMMAND ${IDEM_AMD_CLANG} --target=amdgcn-amd-amdhsa -mcpu=${compiled_target}
                     -mcode-object-version=5 ${stem}.s)
      endif()
      add_custom_command(
        OUTPUT ${objects}
        COMMAND ${compile} -o ${image}
        COMMAND retarget ${stem} ${rdna${rdna}_targets}
        DEPENDS ${source} sgpr_waits
        DEPFILE ${image}.d
        COMMENT "Compiling the RDNA${rdna} kernels ${module}_${type}"
        VERBATIM)
      list(APPEND images ${image})
      string(APPEND image_list "IMAGE(${rdna}, ${module}_${type}, \"${image}\")\n")
    endforeach()
  endforeach()
endforeach()
file(CONFIGURE OUTPUT ${image_directory}/amd_images.inc CONTENT "${image_list}")

add_custom_target(amd_kernels DEPENDS ${images})
set_property(SOURCE src/backend/gpu/device/images.c APPEND PROPERTY OBJECT_DEPENDS ${images})
set_property(SOURCE src/backend/gpu/device/images.c APPEND PROPERTY INCLUDE_DIRECTORIES ${image_directory})
set_property(SOURCE src/backend/gpu/device/images.c APPEND PROPERTY COMPILE_DEFINITIONS HAS_AMD_IMAGES)
