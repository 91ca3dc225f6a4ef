target_sources(tapconv PRIVATE
  check.cpp check_sites.cpp conv.cpp direct/jobs.cpp plan.cpp row_order.cpp runtime.cpp sites.cpp view.cpp voxelize.cpp)
