// A network in memory: nodes in the order that they run, each with one result.
//
// Loading fixes everything but the number of rows on each level: shapes at capacity, and each array's place in the
// workspace. Only a node that starts a level finds its rows out; core/generic/level.h says how others learn them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "core/network/file.h"
#include "tapconv/network.h"
#include "tapconv/sites.h"

namespace tapconv::detail::network {

class Frame;

/// A node's index in its program.
using NodeId = int;

/// The `level` of a node that starts a level, until the program has numbered it.
inline constexpr int kNewLevel = -2;
inline constexpr int kNoLevel = -1;

/// What is known of a node's result before any frame.
struct Value {
  enum class Kind : std::uint8_t { kSites, kMap, kArray };

  Kind kind = Kind::kArray;
  DType dtype = DType::kInt32;
  Shape shape{};  ///< At capacity.
  int level = kNoLevel;
  Shape grid{};                 ///< Of sites.
  std::int64_t batch_size = 0;  ///< Of sites.
  int input_level = kNoLevel;   ///< Of a map, whose `level` is that of its outputs.
};

enum class Storage : std::uint8_t {
  kPlanned,   ///< In the workspace.
  kShared,    ///< That of the node's first source.
  kExternal,  ///< From the frame's allocator: a map.
};

struct Node {
  Value value;
  std::function<void(Frame&)> run;
  Storage storage = Storage::kPlanned;
  /// For the limit on memory: the most bytes that it takes from the allocator for sites, a map or statistics.
  std::int64_t external_bytes = 0;

  // The program fills these in.
  std::vector<NodeId> sources{};
  NodeId last_reader = 0;
  std::size_t offset = 0;  ///< In the workspace.
  bool starts_level = false;
  std::int64_t pair_products = 0;  ///< Of a map, as in `MapOptions`.
};

/// A constant array, by its place in the program's weights.
struct Weight {
  DType dtype;
  Shape shape;
  std::size_t offset;
};

struct Program {
  Device device;
  std::vector<Node> nodes;
  std::vector<NodeId> outputs;
  int levels = 0;
  std::size_t array_bytes = 0, heap_bytes = 0;  ///< The workspace's two parts. The first starts with the `Report`.
  std::size_t weight_bytes = 0;
  Array weights;

  std::vector<NodeInfo> input_infos, node_infos, output_infos;
  std::string output_structure;
};

/// Checks a file's body, plans its memory and uploads its weights.
Program load_program(const Context& context, Bytes body, Device device, std::int64_t max_bytes);

}  // namespace tapconv::detail::network
