cmake_minimum_required(VERSION 3.24)
project(tapconv_example LANGUAGES CXX)

find_package(tapconv 0.1 REQUIRED)
foreach(program layers bird_eye_view)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE tapconv::tapconv)
endforeach()
if(TARGET CUDA::cudart_static)  # tapconv was built with CUDA.
  add_executable(replay replay.cpp)
  target_link_libraries(replay PRIVATE tapconv::tapconv CUDA::cudart_static)
endif()

enable_testing()
add_test(NAME layers COMMAND layers)
set_tests_properties(layers PROPERTIES PASS_REGULAR_EXPRESSION
  "^submanifold: 12 120 30\nstrided: 1 20 3\ninverse: 1 200 3\ndense: 12 123 230\ntiled: 123\n$")

set(data ${PROJECT_SOURCE_DIR}/../../tests/data)
add_test(NAME bird_eye_view COMMAND bird_eye_view ${data}/detector-v1.tap ${data}/points.bin)
set_tests_properties(bird_eye_view PROPERTIES PASS_REGULAR_EXPRESSION "^60 points give a float16 map .1, 6, 8, 3.\n$")
