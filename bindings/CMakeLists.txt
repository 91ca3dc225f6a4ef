find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# On the stable ABI of Python 3.10, nanobind's own code comes from the package nanobind-backend.
if(SKBUILD_SABI_VERSION)
  set(stable_abi BACKEND_MODULE nanobind_backend)
endif()

# NOMINSIZE: small layers are bound by the time spent here.
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${stable_abi}
  context.cpp module.cpp pytorch.cpp tensor.cpp weight_copies.cpp
  blocks.cpp conv.cpp curves.cpp dense.cpp dense_conv.cpp lookup.cpp network.cpp norm.cpp reduce.cpp runtime.cpp
  sites.cpp tiled_matmul.cpp voxelize.cpp)
target_precompile_headers(_core PRIVATE module.h)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_core PRIVATE tapconv::tapconv ${CMAKE_DL_LIBS})
target_compile_definitions(_core PRIVATE TAPCONV_VERSION="${PROJECT_VERSION}")
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # The static CUDA runtime and PyTorch's must not resolve each other's symbols.
  target_link_options(_core PRIVATE "LINKER:--exclude-libs,ALL")
endif()

# A wheel takes this component alone, and the C++ package everything else.
install(TARGETS _core LIBRARY DESTINATION tapconv COMPONENT python EXCLUDE_FROM_ALL)
