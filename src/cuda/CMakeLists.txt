find_package(CUDAToolkit 12 REQUIRED)

set(portable_kernels
  direct/depthwise.cu direct/explicit.cu direct/machine.cu direct/operands.cu direct/sums.cu direct/voxelize.cu
  gemm/sm80.cu
  maps/build.cu maps/reached.cu maps/short_sort.cu maps/site_index.cu maps/sort.cu maps/survey.cu)
target_sources(tapconv PRIVATE backend.cpp conv.cpp runtime.cpp gemm/launch.cpp gemm/sm90.cu ${portable_kernels})
target_link_libraries(tapconv PRIVATE CUDA::cudart_static)

# Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for later chips. The wgmma pipeline is for
# Hopper alone. `cuda_architectures` in backend.cpp reports these.
set(hopper -gencode=arch=compute_90a,code=sm_90a)
set(others -gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_80,code=compute_80)
target_compile_options(tapconv PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:${hopper};--expt-relaxed-constexpr;-Xfatbin=-compress-all;-Xcompiler=-fvisibility=hidden>")
set_source_files_properties(${portable_kernels} TARGET_DIRECTORY tapconv PROPERTIES COMPILE_OPTIONS "${others}")
set_target_properties(tapconv PROPERTIES CUDA_STANDARD 20 CUDA_ARCHITECTURES OFF)
