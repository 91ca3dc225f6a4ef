cmake_minimum_required(VERSION 3.24)
project(tapconv_example LANGUAGES CXX)

find_package(tapconv 0.1 REQUIRED)
add_executable(layers layers.cpp)
target_link_libraries(layers PRIVATE tapconv::tapconv)

enable_testing()
add_test(NAME layers COMMAND layers)
set_tests_properties(layers PROPERTIES PASS_REGULAR_EXPRESSION
  "^submanifold: 12 120 30\nstrided: 1 20 3\ninverse: 1 200 3\ndense: 12 123 230\ntiled: 123\n$")
