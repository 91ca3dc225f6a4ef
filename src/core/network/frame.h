// One run of a program, and what its nodes see of it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/generic/level.h"
#include "core/network/program.h"
#include "core/ops/padded_sites.h"

namespace tapconv::detail::network {

/// A workspace starts with this: an `InputReport`, the rows in use on each level, and the rows found for each.
class Report {
 public:
  static std::int64_t words(int levels) { return kInputWords + std::int64_t{2} * levels; }

  Report(void* memory, int levels) : words_(static_cast<std::int32_t*>(memory)), levels_(levels) {}

  [[nodiscard]] InputReport* input() const { return reinterpret_cast<InputReport*>(words_); }
  [[nodiscard]] std::int32_t* used_rows(int level) const { return at(kInputWords + level); }
  [[nodiscard]] std::int32_t* found_rows(int level) const { return at(kInputWords + levels_ + level); }
  [[nodiscard]] std::int32_t* input_rows() const { return words_ == nullptr ? nullptr : &input()->rows; }
  [[nodiscard]] std::int32_t* has_outside() const { return words_ == nullptr ? nullptr : &input()->has_outside; }

 private:
  static constexpr int kInputWords = sizeof(InputReport) / sizeof(std::int32_t);

  [[nodiscard]] std::int32_t* at(int word) const { return words_ == nullptr ? nullptr : words_ + word; }

  std::int32_t* words_;  // Null on the meta device.
  int levels_;
};

/// A node's result in a workspace. With a `report` that the host can read, it has the frame's rows, and otherwise the
/// capacity's.
View result_of(const Node& node, const View& workspace, const Report* report = nullptr);

class Frame {
 public:
  const Context& context;
  const Device device;
  const std::span<const View> inputs;
  const RunOptions& options;
  const Report report;

  Frame(const Program& program, const Context& context, const View& workspace, std::span<const View> inputs,
        const RunOptions& options);

  /// Runs the next node.
  void step();

  /// Whether arrays have padding, because the host does not know their rows. On the meta device every level is full.
  [[nodiscard]] bool is_padded() const { return device.kind == Device::Kind::kCuda; }
  /// Where the device has the number of a node's rows, if it has padding.
  [[nodiscard]] const std::int32_t* used_rows(NodeId id) const;

  [[nodiscard]] View view(NodeId id) const;
  [[nodiscard]] PaddedSites sites(NodeId id) {
    return {{view(id), program_.nodes[id].value.grid}, used_rows(id), &slots_[id].index};
  }
  [[nodiscard]] const Map& map(NodeId id) const { return slots_[id].map.value(); }
  /// What a node kept beside its result.
  [[nodiscard]] const Array& byproduct(NodeId id) const { return slots_[id].byproduct; }
  [[nodiscard]] View view(const Weight& weight) const;
  template <class Source>
  [[nodiscard]] std::optional<View> view(const std::optional<Source>& source) const {
    return source ? std::optional(view(*source)) : std::nullopt;
  }

  /// The node that is running.
  [[nodiscard]] const Node& node() const { return program_.nodes[current_]; }
  /// Where it writes an array.
  [[nodiscard]] View result() const { return view(current_); }
  /// Where it writes sites, if it starts a level.
  [[nodiscard]] LevelRoom new_level() const;
  void set_byproduct(Array array) { slots_[current_].byproduct = std::move(array); }
  void set_result(Map map) { slots_[current_].map = std::move(map); }

 private:
  struct Slot {
    Array byproduct;
    std::optional<Map> map;
    std::shared_ptr<const void> index;
  };

  const Program& program_;
  const View& workspace_;
  std::vector<Slot> slots_;
  NodeId current_ = -1;
};

/// Runs all nodes, or on a GPU queues them. Returns how large a GPU's heap must be for that.
std::size_t run_frame(const Program& program, const Context& context, const View& workspace,
                      std::span<const View> inputs, const RunOptions& options);

}  // namespace tapconv::detail::network
