cmake_minimum_required(VERSION 3.20)
project(fng LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(
  _native NOMINSIZE
  csrc/bindings.cpp csrc/rows.cpp
  csrc/xla/calls.cpp csrc/xla/cuda.cpp csrc/xla/gpu.cpp csrc/xla/worker.cpp
  csrc/engine/answering.cpp csrc/engine/asking.cpp csrc/engine/bindings.cpp csrc/engine/calls.cpp
  csrc/engine/deadlock.cpp csrc/engine/deputy.cpp csrc/engine/waiting.cpp
  csrc/exchange/exchange.cpp csrc/exchange/regions.cpp csrc/exchange/sharing.cpp csrc/exchange/shipment.cpp
  csrc/exchange/spans.cpp csrc/exchange/transfer.cpp csrc/exchange/voting.cpp
  csrc/grid/grid.cpp csrc/grid/liveness.cpp
  csrc/transports/network.cpp csrc/transports/nixl.cpp csrc/transports/nixl_agent.cpp csrc/transports/shm.cpp
  csrc/transports/staged_link.cpp csrc/transports/tcp.cpp csrc/transports/tcp_socket.cpp csrc/transports/verbs.cpp)
# Without traps, the compiler may make vectors of the fp16 conversions.
target_compile_options(_native PRIVATE -Wall -Wextra -fno-trapping-math)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# XLA's FFI is a few headers in jaxlib, and needs no library.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
target_include_directories(_native SYSTEM PRIVATE "${JAXLIB}/include")

install(TARGETS _native LIBRARY DESTINATION fng)
