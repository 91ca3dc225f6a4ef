find_package(CUDAToolkit 12 REQUIRED)

set(sm80_sources
  conv/depthwise.cu conv/explicit.cu conv/narrow.cu conv/repeat_sums.cu gemm/dense/sm80.cu gemm/sparse/sm80.cu
  gemm/tiled/sm80.cu gemm/tiled/tiled_matmul.cu maps/build.cu maps/pairs.cu maps/patches.cu maps/reached.cu
  maps/regroup.cu maps/short_sort.cu maps/site_index.cu maps/sort.cu maps/scan_coords.cu maps/voxelize.cu
  norm/batch_norm.cu norm/layer_norm.cu support/copy_weights.cu support/machine.cu support/operands.cu
  support/rounding.cu support/sums.cu)
target_sources(tapconv PRIVATE
  backend.cpp conv/dense_conv.cpp conv/sparse_conv.cpp gemm/dense/sm90.cu gemm/launch.cpp gemm/split_k.cpp
  gemm/sparse/pointwise.cu gemm/sparse/resident.cu gemm/sparse/sm90.cu gemm/tiled/sm90.cu support/driver.cpp
  support/runtime.cpp support/signal.cpp ${sm80_sources})
target_link_libraries(tapconv PRIVATE CUDA::cudart_static)

# Hopper always gets its own code, because the planner counts on wgmma there. All other GPUs run the PTX for Ampere:
# as machine code if they are among the chosen, and otherwise once the driver has compiled it.
set(hopper -gencode=arch=compute_90a,code=sm_90a)
set(others -gencode=arch=compute_80,code=compute_80)
set(built sm_90a)
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
string(REPLACE "," ";" chosen "${TAPCONV_CUDA_ARCHITECTURES}")
list(REMOVE_DUPLICATES chosen)
list(REMOVE_ITEM chosen 90 90a)
foreach(number IN LISTS chosen)
  if(NOT number MATCHES "^[0-9]+$" OR number LESS 80)
    message(FATAL_ERROR "TAPCONV_CUDA_ARCHITECTURES takes numbers from 80 on, as in 80,90a,120, but has '${number}'.")
  elseif(known MATCHES "sm_${number}\n")
    list(APPEND others -gencode=arch=compute_80,code=sm_${number})
    list(APPEND built sm_${number})
  else()
    message(WARNING "nvcc ${CMAKE_CUDA_COMPILER_VERSION} does not know sm_${number}, which gets no machine code.")
  endif()
endforeach()
list(SORT built COMPARE NATURAL)
list(JOIN built "\",\"" names)
set_source_files_properties(backend.cpp TARGET_DIRECTORY tapconv PROPERTIES
  COMPILE_DEFINITIONS "TAPCONV_MACHINE_CODE=\"${names}\"" SKIP_PRECOMPILE_HEADERS ON)
target_compile_options(tapconv PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:${hopper};--expt-relaxed-constexpr;-Xfatbin=-compress-all;-Xcompiler=-fvisibility=hidden>")
set_source_files_properties(${sm80_sources} TARGET_DIRECTORY tapconv PROPERTIES COMPILE_OPTIONS "${others}")
set_target_properties(tapconv PROPERTIES CUDA_STANDARD 20 CUDA_ARCHITECTURES OFF)
