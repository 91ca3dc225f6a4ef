cmake_minimum_required(VERSION 3.24)
set(CMAKE_OSX_DEPLOYMENT_TARGET 14.0 CACHE STRING "The oldest macOS")  # Its Metal is the first with bfloat.
project(tapconv VERSION 0.1.0 LANGUAGES CXX)

set(TAPCONV_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF, or AUTO (where nvcc exists)")
set(TAPCONV_CUDA_ARCHITECTURES "80,90a,100,120" CACHE STRING "The GPUs that get machine code")
option(TAPCONV_PYTHON "Build the Python module" OFF)
option(TAPCONV_TESTS "Build the C++ tests" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

include(cmake/find_nvcc.cmake)

add_library(tapconv STATIC)
add_library(tapconv::tapconv ALIAS tapconv)
target_include_directories(tapconv PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE src)
target_compile_features(tapconv PUBLIC cxx_std_20)
# Most sources take less time to compile than these do to parse.
foreach(header algorithm array functional memory optional span string variant vector)
  target_precompile_headers(tapconv PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:<${header}$<ANGLE-R>>")
endforeach()

add_subdirectory(src/core)
add_subdirectory(src/cpu)
# The GPU's planner is plain C++, so that every build can test it.
target_sources(tapconv PRIVATE src/cuda/plan/plan.cpp src/cuda/plan/row_order.cpp)
if(TAPCONV_CUDA)
  add_subdirectory(src/cuda)
else()
  target_sources(tapconv PRIVATE src/cuda/absent.cpp)
endif()
include(cmake/install.cmake)

if(TAPCONV_PYTHON)
  add_subdirectory(bindings)
endif()
if(TAPCONV_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
