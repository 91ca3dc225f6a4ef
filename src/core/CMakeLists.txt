target_sources(tapconv PRIVATE
  check.cpp check_sites.cpp dense_shape.cpp view.cpp window.cpp generic/jobs.cpp
  ops/conv.cpp ops/dense_conv.cpp ops/runtime.cpp ops/sites.cpp ops/tiled_matmul.cpp ops/voxelize.cpp)
