target_sources(tapconv PRIVATE check.cpp conv.cpp plan.cpp row_order.cpp runtime.cpp sites.cpp view.cpp voxelize.cpp)
