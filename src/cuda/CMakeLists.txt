find_package(CUDAToolkit 12 REQUIRED)

set(sm80_sources
  conv/depthwise.cu conv/explicit.cu conv/narrow.cu conv/repeat_sums.cu gemm/dense/sm80.cu gemm/sparse/sm80.cu
  gemm/tiled/sm80.cu gemm/tiled/tiled_matmul.cu maps/build.cu maps/pairs.cu maps/patches.cu maps/reached.cu
  maps/regroup.cu maps/short_sort.cu maps/site_index.cu maps/sort.cu maps/scan_coords.cu maps/voxelize.cu
  norm/batch_norm.cu norm/layer_norm.cu support/machine.cu support/operands.cu support/rounding.cu support/sums.cu)
target_sources(tapconv PRIVATE
  backend.cpp conv/dense_conv.cpp conv/sparse_conv.cpp gemm/dense/sm90.cu gemm/launch.cpp gemm/split_k.cpp
  gemm/sparse/resident.cu gemm/sparse/sm90.cu gemm/tiled/sm90.cu support/driver.cpp support/runtime.cpp
  support/signal.cpp ${sm80_sources})
target_link_libraries(tapconv PRIVATE CUDA::cudart_static)

# Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for later chips. The wgmma pipeline is for
# Hopper alone. `cuda_architectures` in backend.cpp reports these.
set(hopper -gencode=arch=compute_90a,code=sm_90a)
set(others -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=compute_80)
target_compile_options(tapconv PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:${hopper};--expt-relaxed-constexpr;-Xfatbin=-compress-all;-Xcompiler=-fvisibility=hidden>")
set_source_files_properties(${sm80_sources} TARGET_DIRECTORY tapconv PROPERTIES COMPILE_OPTIONS "${others}")
set_target_properties(tapconv PROPERTIES CUDA_STANDARD 20 CUDA_ARCHITECTURES OFF)
