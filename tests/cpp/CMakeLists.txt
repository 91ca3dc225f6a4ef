set(TAPCONV_TEST_FILES "*_test.cpp" CACHE STRING "The C++ tests to build")
set(TAPCONV_GOOGLETEST_SOURCE "" CACHE PATH "GoogleTest's source, where none is installed for the target")
if(TAPCONV_GOOGLETEST_SOURCE)
  set(BUILD_GMOCK OFF CACHE BOOL "")
  add_subdirectory(${TAPCONV_GOOGLETEST_SOURCE} googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest REQUIRED)
endif()
include(GoogleTest)

# The reference is optimised in every build: under the sanitizers it would otherwise take as long as the kernels.
add_library(tapconv_test_support OBJECT support.cpp)
target_compile_options(tapconv_test_support PRIVATE -O2)
target_link_libraries(tapconv_test_support PUBLIC tapconv GTest::gtest)

file(GLOB tests CONFIGURE_DEPENDS ${TAPCONV_TEST_FILES})
add_executable(tapconv_tests ${tests})
target_include_directories(tapconv_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
# Optimising the assertions takes far longer than running them.
target_compile_options(tapconv_tests PRIVATE -O0)
target_precompile_headers(tapconv_tests PRIVATE support.h <algorithm>)
target_link_libraries(tapconv_tests PRIVATE tapconv_test_support GTest::gtest_main)
gtest_discover_tests(tapconv_tests DISCOVERY_MODE PRE_TEST)

if(TAPCONV_CUDA)  # The tests of networks and of maps' orders then also run on any GPU.
  find_package(CUDAToolkit REQUIRED)
  target_compile_definitions(tapconv_tests PRIVATE TAPCONV_TEST_CUDA)
  target_link_libraries(tapconv_tests PRIVATE CUDA::cudart_static)
endif()

# A program of its own, because it replaces `operator new` to count memory.
add_executable(tapconv_fuzz_network fuzz_network.cpp)
target_link_libraries(tapconv_fuzz_network PRIVATE tapconv)
add_test(NAME NetworkFile.Fuzz COMMAND tapconv_fuzz_network 3)

foreach(target tapconv_tests tapconv_fuzz_network)
  target_compile_definitions(${target} PRIVATE TAPCONV_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
endforeach()
