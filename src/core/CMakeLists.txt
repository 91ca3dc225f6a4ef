target_sources(tapconv PRIVATE check.cpp conv.cpp runtime.cpp sites.cpp view.cpp voxelize.cpp)
