cmake_minimum_required(VERSION 3.20)
project(pim_moe_core LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
# torch loads libgomp.so.1 too, so both run on one pool of threads. Never bundle a renamed copy.
find_package(OpenMP REQUIRED)

nanobind_add_module(_native NOMINSIZE csrc/backward.cpp csrc/bindings.cpp csrc/sum_places.cpp csrc/forward.cpp
                    csrc/job.cpp csrc/packing.cpp csrc/paths.cpp csrc/quantize.cpp csrc/routing.cpp
                    csrc/step/attention.cpp csrc/step/bindings.cpp csrc/step/dense.cpp csrc/step/router.cpp
                    csrc/step/step.cpp csrc/xla/handler.cpp)
set_source_files_properties(csrc/quantize.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)

# Two sources, compiled once for each instruction set. csrc/paths.cpp picks among them at run time.
function(add_path source name)
  add_library(${name} OBJECT csrc/cpu/${source}.cpp)
  target_compile_definitions(${name} PRIVATE PIM_PATH=${name})
  target_compile_options(${name} PRIVATE -Wall -Wextra -ffp-contract=fast ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_path(kernels portable)
add_path(packed portable_formats)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_path(kernels avx2 ${AVX2})
  add_path(kernels avx512 ${AVX512})
  add_path(kernels avx512_bf16 ${AVX512} -mavx512bf16)
  add_path(kernels amx_bf16 ${AVX512} -mavx512bf16 -mamx-tile -mamx-bf16)
  add_path(packed avx2_formats ${AVX2})
  add_path(packed avx512_formats ${AVX512})
  add_path(packed avx512_vnni_formats ${AVX512} -mavx512vnni)
endif()

# XLA's FFI is a few headers in jaxlib, and needs no library.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
target_include_directories(_native SYSTEM PRIVATE "${JAXLIB}/include")

install(TARGETS _native LIBRARY DESTINATION pim_moe_core)
