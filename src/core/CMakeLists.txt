target_sources(tapconv PRIVATE
  backend.cpp check.cpp check_sites.cpp dense_shape.cpp meta.cpp view.cpp window.cpp
  ops/conv.cpp ops/curves.cpp ops/dense.cpp ops/dense_conv.cpp ops/lookup.cpp ops/norm.cpp ops/reduce.cpp
  ops/runtime.cpp ops/sites.cpp ops/tiled_matmul.cpp ops/voxelize.cpp)
