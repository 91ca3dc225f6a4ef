target_sources(tapconv PRIVATE
  check.cpp check_sites.cpp conv.cpp dense_conv.cpp dense_shape.cpp direct/jobs.cpp
  plan.cpp row_order.cpp runtime.cpp sites.cpp tiled_matmul.cpp view.cpp voxelize.cpp window.cpp)
