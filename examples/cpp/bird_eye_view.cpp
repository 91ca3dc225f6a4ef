// From a LiDAR scan to a bird's-eye feature map, with a network that voxelises its points.
// Usage: bird_eye_view NET.tap SCAN.bin [MAP.bin]

#include <tapconv/network.h>

#include <algorithm>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <thread>
#include <vector>

#include "read_scan.h"

using namespace tapconv;

int main(int argc, char** argv) try {
  if (argc != 3 && argc != 4) throw std::runtime_error("usage: bird_eye_view NET.tap SCAN.bin [MAP.bin]");
  Context context;
  context.threads = std::max<int>(std::thread::hardware_concurrency(), 1);

  // Once.
  const Network network = Network::load(context, argv[1], Device::cpu());
  const Array workspace = network.make_workspace(context);

  // For each frame.
  const std::int64_t columns = network.inputs()[0].shape[1];
  std::vector<float> scan = read_scan(argv[2], columns);
  const View points{scan.data(), DType::kFloat32, Device::cpu(), {std::ssize(scan) / columns, columns}};
  const FrameResult result = network.run(context, workspace.view, {points});
  if (result.overflow()) throw std::runtime_error(to_string(*result.overflow()));
  const View map = result.outputs()[0];

  std::cout << points.shape[0] << " points give a " << to_string(map.dtype) << " map " << to_string(map.shape) << '\n';
  if (argc == 4 && !std::ofstream(argv[3], std::ios::binary).write(map.as<char>(), map.bytes()).flush()) {
    throw std::runtime_error("cannot write the map");
  }
} catch (const std::exception& error) {
  std::cerr << "bird_eye_view: " << error.what() << '\n';
  return 1;
}
