// What a kind of node needs to read itself from a file.
//
// Each kind is one function. It reads its fields, checks them against its sources, and returns its result's shape with
// the work that makes it. What the public operations check is left to them: loading runs a frame on the meta device.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "core/network/file.h"
#include "core/network/frame.h"
#include "tapconv/epilogue.h"

namespace tapconv::detail::network {

/// An earlier node.
struct Source : Value {
  NodeId id;
};

/// An epilogue, but for its residual's address.
struct StoredEpilogue {
  std::optional<NodeId> residual;
  Activation activation;
  double slope;

  [[nodiscard]] Epilogue in(const Frame& frame) const { return {frame.view(residual), activation, slope}; }
};

class NodeReader : public FieldReader {
 public:
  /// An array's bytes in the file, and their place in the weights.
  struct Constant {
    Bytes bytes;
    std::size_t offset;
  };

  NodeReader(Bytes body, Program& program) : FieldReader(body), program_(program) {}

  Source source();
  Source sites() { return source(Value::Kind::kSites); }
  Source map() { return source(Value::Kind::kMap); }
  Source array() { return source(Value::Kind::kArray); }
  /// An array with a row for each site of this level.
  Source features(int level);
  Weight weight();
  std::optional<Weight> optional_weight() { return flag() ? std::optional(weight()) : std::nullopt; }
  Geometry geometry();
  /// That of a node with this result.
  StoredEpilogue epilogue(const Value& result);

  /// The node that is being read.
  [[nodiscard]] NodeId id() const { return static_cast<NodeId>(program_.nodes.size()); }
  [[nodiscard]] std::string_view kind_of(const Source& source) const { return program_.node_infos[source.id].kind; }
  /// Inputs are listed in the reverse order of their nodes: features, and then coordinates.
  void add_input(NodeInfo info) { program_.input_infos.insert(program_.input_infos.begin(), std::move(info)); }
  [[nodiscard]] const NodeInfo& first_input() const { return program_.input_infos.front(); }

  /// Notes that the node multiplies this often for each of a map's pairs.
  void add_products(const Source& map, std::int64_t products) {
    NodeId built = map.id;
    while (program_.node_infos[built].kind == "transposed_map") built = program_.nodes[built].sources.front();
    program_.nodes[built].pair_products += products;
  }

  /// Those that have been read since the last call.
  std::vector<NodeId> take_sources() { return std::exchange(sources_, {}); }
  [[nodiscard]] std::span<const Constant> constants() const { return constants_; }

 private:
  Source source(Value::Kind kind);

  Program& program_;
  std::vector<NodeId> sources_;
  std::vector<Constant> constants_;
};

struct NodeKind {
  std::string_view name;
  Node (*read)(NodeReader& in);
};

std::span<const NodeKind> site_kinds();
std::span<const NodeKind> layer_kinds();
std::span<const NodeKind> array_kinds();

/// A floating array of a shape that later nodes can take.
Value array_value(DType dtype, const Shape& shape, int level = kNoLevel);

/// `array` with another extent on its second axis.
Value with_channels(const Value& array, std::int64_t channels);

/// Requires that `axes` names each axis once, and returns `shape` in that order.
Shape permuted(const Shape& shape, const Shape& axes);

}  // namespace tapconv::detail::network
