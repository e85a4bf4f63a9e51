cmake_minimum_required(VERSION 3.20...4.0)
project(tempreg LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(FATAL_ERROR "The kernels use vector extensions: build with GCC 12+ or Clang 16+.")
endif()

find_package(Python 3.14 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 3 CONFIG REQUIRED)
find_package(Threads REQUIRED)

include_directories(cpp)
add_compile_options(-Wall -Wextra -Wshadow)

file(GLOB portable_sources CONFIGURE_DEPENDS cpp/*.cpp cpp/*/*.cpp)
file(GLOB simd_sources CONFIGURE_DEPENDS cpp/*/simd/*.cpp)

# NO_EXTRAS turns off link-time optimisation, which could mix the instruction sets.
pybind11_add_module(_tempreg MODULE NO_EXTRAS ${portable_sources})
target_link_libraries(_tempreg PRIVATE Threads::Threads)
# No fused multiply-add: near ties and scores near a threshold must resolve alike on every processor.
set_source_files_properties(cpp/heads/argmax.cpp cpp/heads/scores.cpp
  PROPERTIES COMPILE_OPTIONS -ffp-contract=off)

function(add_instruction_set name)
  add_library(${name} OBJECT ${simd_sources})
  target_compile_definitions(${name} PRIVATE TEMPREG_ISA=${name})
  target_compile_options(${name} PRIVATE -fopenmp-simd ${ARGN})  # Pragmas only: no runtime.
  target_link_libraries(_tempreg PRIVATE ${name})
endfunction()

# Narrowest first: the linker keeps its first copy of a standard-library function, and that copy
# must run wherever its callers do. cpp/shared/dispatch.cpp detects the same CPU features.
add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|amd64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()

install(TARGETS _tempreg LIBRARY DESTINATION .)
install(FILES cpp/_tempreg.pyi DESTINATION _tempreg-stubs RENAME __init__.pyi)
