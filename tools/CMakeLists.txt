# The other forms of the kernels, which the tests and the tools build on first use.
include_directories(.)

# The emulator's headers come first, and so hide the real ptx.h. Fortified jumps refuse fibers.
file(GLOB emulator_sources emulator/*.cc emulator/*.cu)
list(FILTER emulator_sources EXCLUDE REGEX "/controls\\.cc$")
add_library(emulator OBJECT ${CUDA_SOURCES} ${emulator_sources})
set_source_files_properties(${CUDA_SOURCES} ${emulator_sources} PROPERTIES LANGUAGE CXX)
target_include_directories(emulator BEFORE PRIVATE emulator/include)
target_compile_options(emulator PRIVATE -U_FORTIFY_SOURCE -fcf-protection=none)
if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=address")
  # The fibers switch stacks behind AddressSanitizer's back; UBSan still checks arrays there.
  target_compile_options(emulator PRIVATE --param=asan-stack=0)
endif()
add_package(emulated $<TARGET_OBJECTS:emulator>)
target_sources(emulated PRIVATE emulator/controls.cc)

# The kernels as programs, for sanitizers and for other processors.
foreach(name runner static_runner)
  add_executable(${name} runner/runner.cc ${CPU_ENTRY} $<TARGET_OBJECTS:cpu>)
endforeach()
target_link_options(static_runner PRIVATE -static)
add_executable(emulated_runner runner/runner.cc)
target_link_libraries(emulated_runner PRIVATE emulated_kernels)

if(NVCC)
  file(GLOB interpreter machine_code/interpreter/*.cc)
  # Rounding modes change at run time, and a product must not fuse with a later sum.
  set_source_files_properties(${interpreter}
    PROPERTIES COMPILE_OPTIONS "-O3;-frounding-math;-ffp-contract=off")
  add_python_module(interpreted machine_code/controls.cc machine_code/route.cc ${interpreter})
  add_nvcc_source(interpreted ${CMAKE_CURRENT_SOURCE_DIR}/machine_code/runtime.cc
    -I${CMAKE_CURRENT_SOURCE_DIR})
  # The linker takes from the archive only what is still missing, and so leaves out cpu/run.cc.
  target_link_libraries(interpreted PRIVATE with_cuda_kernels)
  target_link_options(interpreted PRIVATE LINKER:-Bsymbolic)
endif()
