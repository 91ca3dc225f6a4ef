// A network in memory: nodes in the order that they run, each with one result.
//
// Loading fixes everything but the number of rows on each level: shapes at capacity, and each array's place in the
// workspace. A node learns its rows only from the `Frame`, and only a node that starts a level finds them out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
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
  kExternal,  ///< The caller's, or from the allocator.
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
  std::size_t workspace_bytes = 0, weight_bytes = 0;
  Array weights;

  std::vector<NodeInfo> input_infos, node_infos, output_infos;
  std::string output_structure;
};

/// Checks a file's body, plans its memory and uploads its weights.
Program load_program(const Context& context, Bytes body, Device device, std::int64_t max_bytes);

/// One run of a program, and what its nodes see of it. On the meta device every level is full.
class Frame {
 public:
  const Context& context;
  const Device device;
  const std::span<const View> inputs;
  const RunOptions& options;

  Frame(const Program& program, const Context& context, const View& workspace, std::span<const View> inputs,
        const RunOptions& options);

  /// Runs the next node. Returns any overflow, after which no further node may run.
  std::optional<Overflow> step();

  [[nodiscard]] View view(NodeId id) const;
  [[nodiscard]] Sites sites(NodeId id) const { return {view(id), program_.nodes[id].value.grid}; }
  [[nodiscard]] const Map& map(NodeId id) const { return slots_[id].map.value(); }
  /// What a node kept beside its result.
  [[nodiscard]] const Array& byproduct(NodeId id) const { return slots_[id].byproduct; }
  [[nodiscard]] View view(const Weight& weight) const;
  template <class Source>
  [[nodiscard]] std::optional<View> view(const std::optional<Source>& source) const {
    return source ? std::optional(view(*source)) : std::nullopt;
  }

  /// Where a planned node writes.
  [[nodiscard]] View result() const { return view(current_); }
  void set_result(Array array, Array byproduct = {});
  void set_result(Map map) { slots_[current_].map = std::move(map); }

 private:
  struct Slot {
    Array array, byproduct;
    std::optional<Map> map;
  };

  const Program& program_;
  std::byte* workspace_;
  std::vector<Slot> slots_;
  std::vector<std::int64_t> rows_;  // Of each level.
  NodeId current_ = -1;
};

}  // namespace tapconv::detail::network
