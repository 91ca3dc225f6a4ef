target_sources(tapconv PRIVATE
  backend.cpp check.cpp check_sites.cpp dense_shape.cpp meta.cpp view.cpp window.cpp
  network/array_nodes.cpp network/copies.cpp network/file.cpp network/frame.cpp network/heap.cpp
  network/layer_nodes.cpp network/memory_plan.cpp network/network.cpp network/node_reader.cpp network/program.cpp
  network/site_nodes.cpp
  ops/conv.cpp ops/curves.cpp ops/dense.cpp ops/dense_conv.cpp ops/lookup.cpp ops/norm.cpp ops/reduce.cpp
  ops/runtime.cpp ops/sites.cpp ops/tiled_matmul.cpp ops/voxelize.cpp)
