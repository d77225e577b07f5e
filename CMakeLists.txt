# Builds the kernels and their Python module. buildtools/cmake.py runs this, and sets:
#   PYTHON_INCLUDES, MODULE_SUFFIX   the headers of Python and pybind11, and a module's file ending
#   NVCC, CUDA_RUNTIME, CUDA_CHIPS   nvcc with its flags, its runtime and the chips; all optional
cmake_minimum_required(VERSION 3.24)
project(blocksparse LANGUAGES CXX)

set(SOURCE ${PROJECT_SOURCE_DIR}/src)
# The user's CXXFLAGS come last, so that they win.
string(PREPEND CMAKE_CXX_FLAGS
  "-std=c++17 -O2 -ffp-contract=fast -Wall -Wextra -fPIC -fvisibility=hidden -pthread ")
if(DEFINED ENV{AR})
  set(CMAKE_AR $ENV{AR})
endif()
include_directories(${SOURCE})

# Each instruction set is a file under src/kernels/cpu/isa, built with its own flags.
execute_process(COMMAND sh -c "\"$0\" ${CMAKE_CXX_COMPILER_ARG1} -dumpmachine" ${CMAKE_CXX_COMPILER}
  OUTPUT_VARIABLE machine COMMAND_ERROR_IS_FATAL ANY)
set(INSTRUCTION_SETS generic)
if(machine MATCHES "^x86_64")
  list(APPEND INSTRUCTION_SETS avx2 avx512 avx512_vnni avx512_bf16)
  set(FLAGS_avx2 -mavx2 -mfma -mf16c)
  set(FLAGS_avx512 ${FLAGS_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(FLAGS_avx512_vnni ${FLAGS_avx512} -mavx512vnni)
  set(FLAGS_avx512_bf16 ${FLAGS_avx512} -mavx512bf16)
elseif(machine MATCHES "^aarch64")
  list(APPEND INSTRUCTION_SETS neon neon_dot)
  set(FLAGS_neon_dot -march=armv8.2-a+dotprod)
endif()

# The CPU's entry stays apart, since the emulator puts its own in that place.
set(CPU_ENTRY ${SOURCE}/kernels/cpu/run.cc)
file(GLOB_RECURSE portable ${SOURCE}/kernels/common/*.cc ${SOURCE}/kernels/cpu/*.cc)
list(FILTER portable EXCLUDE REGEX "/kernels/cpu/(isa/[^/]*|run\\.cc)$")
add_library(cpu OBJECT ${portable})
foreach(name IN LISTS INSTRUCTION_SETS)
  set(file ${SOURCE}/kernels/cpu/isa/${name}.cc)
  target_sources(cpu PRIVATE ${file})
  set_source_files_properties(${file} PROPERTIES COMPILE_OPTIONS "${FLAGS_${name}}")
endforeach()

# Adds `source` to `target` through nvcc, whose report lands in a .log beside the object file.
# The tests read those reports, and CMake's own CUDA language would not keep them.
function(add_nvcc_source target source)
  file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${source})
  string(MAKE_C_IDENTIFIER ${name} stem)
  set(stem ${PROJECT_BINARY_DIR}/nvcc/${target}/${stem})
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/nvcc/${target})
  add_custom_command(OUTPUT ${stem}.o DEPENDS ${source} DEPFILE ${stem}.d
    COMMAND sh -c [[log=$0; "$@" >"$log" 2>&1 || { cat "$log"; false; }]] ${stem}.log
      ${NVCC} ${ARGN} -MMD -MF ${stem}.d -c ${source} -o ${stem}.o
    COMMENT "Compiling ${name} with nvcc" VERBATIM)
  target_sources(${target} PRIVATE ${stem}.o)
endfunction()

add_library(binding OBJECT ${SOURCE}/ops/python_module.cc)
target_include_directories(binding SYSTEM PUBLIC ${PYTHON_INCLUDES})

# Makes <target>/_kernels.<ending>, which Python imports.
function(add_python_module target)
  add_library(${target} MODULE ${ARGN})
  target_link_libraries(${target} PRIVATE binding dl)
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME _kernels SUFFIX ${MODULE_SUFFIX}
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${target})
endfunction()

# Makes that module, and beside it libkernels.a, whose target is <target>_kernels.
function(add_package target)
  add_library(${target}_kernels STATIC $<TARGET_OBJECTS:cpu> ${ARGN})
  set_target_properties(${target}_kernels PROPERTIES OUTPUT_NAME kernels
    ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${target})
  add_python_module(${target})
  target_link_libraries(${target} PRIVATE ${target}_kernels)
endfunction()

# Two targets, so that a build without CUDA does not make Ninja forget what nvcc has compiled.
add_package(without_cuda ${CPU_ENTRY} ${SOURCE}/kernels/cuda/absent.cc)
file(GLOB_RECURSE CUDA_SOURCES ${SOURCE}/kernels/cuda/*.cu)
if(NVCC)
  add_package(with_cuda ${CPU_ENTRY})
  target_link_libraries(with_cuda PRIVATE ${CUDA_RUNTIME} dl rt)
  # All machine code comes from one PTX, which is kept for the driver to compile for other chips.
  list(TRANSFORM CUDA_CHIPS PREPEND -gencode=arch=compute_80,code=sm_ OUTPUT_VARIABLE for_all)
  list(APPEND for_all -gencode=arch=compute_80,code=compute_80)
  set(flags -Xptxas=-v -Xfatbin=-compress-all)
  foreach(file IN LISTS CUDA_SOURCES)
    if(NOT file MATCHES "/hopper/[^/]*$")
      add_nvcc_source(with_cuda_kernels ${file} ${flags} ${for_all})
    elseif(90 IN_LIST CUDA_CHIPS)
      # No other chip, earlier or later, has the instructions of sm_90a.
      add_nvcc_source(with_cuda_kernels ${file} ${flags} -gencode=arch=compute_90a,code=sm_90a)
    endif()
  endforeach()
  if(NOT 90 IN_LIST CUDA_CHIPS)
    target_sources(with_cuda_kernels PRIVATE ${SOURCE}/kernels/cuda/attention/hopper/absent.cc)
  endif()
endif()

# An sdist has neither folder.
foreach(folder tools bench)
  if(EXISTS ${PROJECT_SOURCE_DIR}/${folder}/CMakeLists.txt)
    add_subdirectory(${folder} EXCLUDE_FROM_ALL)
  endif()
endforeach()
