# Compiles each kernel file ahead of time, once for bf16 and once for f16, and embeds the modules in
# idem_objects. They hold machine code for sm_80 (which every sm_8x runs), sm_90a and, from nvcc 12.8, sm_120;
# and PTX that the driver compiles for other cards.
option(IDEM_HOPPER_ONLY "Compile the NVIDIA kernels for sm_90a alone, which saves most of the wait" OFF)
find_program(NVCC nvcc HINTS $ENV{CUDA_HOME}/bin /usr/local/cuda/bin)
if(NOT IDEM_CUDA OR NOT NVCC)
  message(NOTICE "idem: building without NVIDIA kernels (they need nvcc and IDEM_CUDA=ON); the CPU will run")
  return()
endif()

execute_process(COMMAND ${NVCC} --version OUTPUT_VARIABLE nvcc_banner)
string(REGEX MATCH "release ([0-9]+)\\.([0-9]+)" nvcc_release "${nvcc_banner}")
math(EXPR cuda_version "0${CMAKE_MATCH_1} * 1000 + 0${CMAKE_MATCH_2} * 10")
if(cuda_version LESS 12010)
  message(NOTICE "idem: building without NVIDIA kernels (they need nvcc 12.1 or later); the CPU will run")
  return()
endif()

set(nvcc_flags -fatbin -x cu -std=c++17 -O3 --fmad=false -I${PROJECT_SOURCE_DIR}/kernels
               -I${PROJECT_SOURCE_DIR}/src)
if(IDEM_WERROR)
  list(APPEND nvcc_flags -Werror all-warnings)
endif()
file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS kernels/portable/*.c kernels/hopper/*.cu)

set(portable_targets "")
set(has_sm_120 0)
if(NOT IDEM_HOPPER_ONLY)
  set(portable_targets -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=compute_80)
  if(cuda_version GREATER_EQUAL 12080)
    list(APPEND portable_targets -gencode=arch=compute_80,code=sm_120)
    set(has_sm_120 1)
  endif()
endif()

set(image_directory ${PROJECT_BINARY_DIR}/kernels)
set(images "")
set(image_list "")
foreach(source ${kernel_files})
  get_filename_component(module ${source} NAME_WE)
  set(targets -gencode=arch=compute_90a,code=sm_90a)
  if(source MATCHES "\\.c$")
    list(APPEND targets ${portable_targets})
  endif()
  foreach(type bf16 f16)
    string(COMPARE EQUAL ${type} f16 is_f16)
    set(image ${image_directory}/${module}_${type}.fatbin)
    add_custom_command(
      OUTPUT ${image}
      COMMAND ${NVCC} ${nvcc_flags} ${targets} -DWAVE_F16=${is_f16} -MD -MF ${image}.d ${source} -o ${image}
      DEPENDS ${source}
      DEPFILE ${image}.d
      COMMENT "Compiling the NVIDIA kernels ${module}_${type}"
      VERBATIM)
    list(APPEND images ${image})
    string(APPEND image_list "IMAGE(0, ${module}_${type}, \"${image}\")\n")
  endforeach()
endforeach()
file(CONFIGURE OUTPUT ${image_directory}/cuda_images.inc CONTENT "${image_list}")

set_source_files_properties(
  src/backend/gpu/device/images.c PROPERTIES
  OBJECT_DEPENDS "${images}"
  INCLUDE_DIRECTORIES ${image_directory}
  COMPILE_DEFINITIONS "CUDA_IMAGE_VERSION=${cuda_version};CUDA_IMAGE_HAS_SM_120=${has_sm_120}")
