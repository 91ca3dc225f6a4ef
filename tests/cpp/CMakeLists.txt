find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
add_executable(tapconv_tests ${tests} support.cpp)
target_include_directories(tapconv_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
# Optimising the assertions takes far longer than running them.
set_source_files_properties(${tests} PROPERTIES COMPILE_OPTIONS -O0)
target_link_libraries(tapconv_tests PRIVATE tapconv GTest::gtest_main)
gtest_discover_tests(tapconv_tests DISCOVERY_MODE PRE_TEST)
