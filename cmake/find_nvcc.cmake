# Resolves TAPCONV_CUDA to ON or OFF, and enables the language.
if(TAPCONV_CUDA AND NOT APPLE)
  set(given "${CMAKE_CUDA_COMPILER}" "$ENV{CUDACXX}" nvcc)
  find_program(nvcc NAMES ${given} NO_CACHE)
  cmake_path(GET nvcc PARENT_PATH toolkit)
  cmake_path(GET toolkit PARENT_PATH toolkit)
  # NVIDIA's Python packages have neither the lib64 in which nvcc looks, nor the libcudart.so that CMake wants.
  if(EXISTS "${toolkit}/lib/libcudart.so.13" AND NOT EXISTS "${toolkit}/lib/libcudart.so")
    string(JOIN ":" folders "${toolkit}/lib" $ENV{LIBRARY_PATH})
    set(ENV{LIBRARY_PATH} "${folders}")
    set(CUDA_CUDART "${toolkit}/lib/libcudart.so.13" CACHE FILEPATH "The shared CUDA runtime")
  endif()
endif()

if(TAPCONV_CUDA STREQUAL "AUTO" AND APPLE)
  set(TAPCONV_CUDA OFF)
elseif(TAPCONV_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(TAPCONV_CUDA ON)
  else()
    set(TAPCONV_CUDA OFF)
    unset(CMAKE_CUDA_COMPILER CACHE)  # So that the next build looks again.
    message(WARNING "No working nvcc was found, so tapconv is built for the CPU alone.")
  endif()
endif()

if(TAPCONV_CUDA)
  # Each target names its own architectures.
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Debian 12's does not know that nvcc speaks C++20.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
    list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
  endif()
endif()
