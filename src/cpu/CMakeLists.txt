find_package(Threads REQUIRED)
target_link_libraries(tapconv PRIVATE Threads::Threads)
target_sources(tapconv PRIVATE
  backend.cpp dense/bias_grad.cpp dense/conv.cpp dense/direct_conv.cpp dense/pass.cpp dense/regions.cpp
  dense/strided.cpp dense/tiled_matmul.cpp dense/weight_grad.cpp dense/window.cpp
  runtime/machine.cpp runtime/memory.cpp runtime/parallel.cpp runtime/pool.cpp
  simd/instruction_sets.cpp sparse/bias_grad.cpp sparse/conv.cpp sparse/conv_map.cpp sparse/depthwise.cpp
  sparse/directory.cpp sparse/norm.cpp sparse/reached_sites.cpp sparse/sort.cpp sparse/submanifold_map.cpp
  sparse/tile_writer.cpp sparse/voxelize.cpp sparse/weight_grad.cpp)

# Compiles simd/simd.cpp into the namespace `name`, with the flags that follow.
function(tapconv_add_instruction_set name)
  add_library(tapconv_${name} OBJECT simd/simd.cpp)
  target_include_directories(tapconv_${name} PRIVATE .. ${PROJECT_SOURCE_DIR}/include)
  target_compile_definitions(tapconv_${name} PRIVATE TAPCONV_INSTRUCTION_SET=${name})
  target_compile_options(tapconv_${name} PRIVATE -ffp-contract=fast ${ARGN})
  target_sources(tapconv PRIVATE $<TARGET_OBJECTS:tapconv_${name}>)
endfunction()

tapconv_add_instruction_set(baseline)

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TAPCONV_X86_64)
if(TAPCONV_X86_64)
  tapconv_add_instruction_set(avx2 -mavx2 -mfma)
  tapconv_add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma)
endif()
