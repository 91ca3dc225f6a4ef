#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

/// A file of float32 points without a header. It does not say its `columns`: KITTI has 4, and nuScenes 5.
inline std::vector<float> read_scan(const std::filesystem::path& path, std::int64_t columns) {
  const std::size_t bytes = std::filesystem::file_size(path);
  if (path.string().ends_with(".pcd.bin") && columns != 5) {
    throw std::runtime_error("a nuScenes scan has 5 values a point, but the network takes " + std::to_string(columns));
  }
  if (bytes % (columns * sizeof(float)) != 0) throw std::runtime_error("the scan's points are not the network's");
  std::vector<float> values(bytes / sizeof(float));
  std::ifstream file(path, std::ios::binary);
  if (!file.read(reinterpret_cast<char*>(values.data()), bytes)) throw std::runtime_error("cannot read the scan");
  return values;
}
