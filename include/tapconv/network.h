// A trained network from a file that `tapconv.export` or `tapconv convert` wrote. docs/network-format.md has the
// format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tapconv/context.h"
#include "tapconv/view.h"

namespace tapconv {

namespace detail::network {
struct Program;
}

/// An input, a node or an output. A *level* is a set of sites, and has a capacity: the most rows that a frame may have.
struct NodeInfo {
  std::string name;
  std::string kind;  ///< The operation that makes it, such as "conv".
  DType dtype = DType::kFloat32;
  Shape shape;     ///< With a row for each site of a level, the first extent is the capacity. A map's is [rows, taps].
  int level = -1;  ///< The level whose rows it has, counted from the input's. -1 for an array of one fixed shape.
  Shape grid;      ///< That of coordinates. Empty for the rest.
  std::int64_t batch_size = 0;  ///< The samples that coordinates may have.
};

/// A frame had more sites on a level than its capacity.
struct Overflow {
  int level = 0;
  std::string name;  ///< Of the node that creates the level.
  std::int64_t rows = 0, capacity = 0;
};

std::string to_string(const Overflow& overflow);

/// What a frame gave: outputs, or an overflow.
class FrameResult {
 public:
  explicit FrameResult(std::vector<View> outputs) : outputs_(std::move(outputs)) {}
  explicit FrameResult(Overflow overflow) : overflow_(std::move(overflow)) {}

  [[nodiscard]] const std::optional<Overflow>& overflow() const { return overflow_; }
  /// Contiguous arrays with this frame's rows. They lie in the workspace, at the same addresses for every frame, and
  /// are ready in the stream's order. After an overflow this throws `std::overflow_error`, which describes it.
  [[nodiscard]] std::vector<View> outputs() const;

 private:
  std::vector<View> outputs_;
  std::optional<Overflow> overflow_;
};

struct LoadOptions {
  /// The most bytes that each of these may take: the file, the workspace, and all sites and maps at their capacities.
  /// A network that needs more is refused before anything is allocated for it.
  std::int64_t max_bytes = std::int64_t{16} << 30;
};

struct RunOptions {
  bool allow_tf32 = false;  ///< As in `ConvOptions`.
  /// If set, is called after each node's work has been queued, with its index in `nodes()` and its result's shape.
  std::function<void(std::size_t node, const Shape& shape)> after_node{};
};

/// Immutable and cheap to copy. Any number of threads may run one at once, each with its own workspace and stream.
class Network {
 public:
  /// Checks the whole network, and copies its weights into memory from the context's allocator. On a GPU this waits for
  /// the stream, which must outlive the network. On the meta device nothing is allocated.
  ///
  /// A file that is truncated, corrupted, too large or of a later format throws `std::invalid_argument`, and one that
  /// cannot be read `std::system_error`.
  static Network load(const Context& context, const std::filesystem::path& path, Device device = Device::cpu(),
                      const LoadOptions& options = {});
  /// The same from a file's bytes, which need not outlive the call.
  static Network from_bytes(const Context& context, std::span<const std::byte> file, Device device = Device::cpu(),
                            const LoadOptions& options = {});

  [[nodiscard]] Device device() const;
  /// Either `features` and int32 `coords`, or `points`.
  [[nodiscard]] std::span<const NodeInfo> inputs() const;
  [[nodiscard]] std::span<const NodeInfo> nodes() const;
  [[nodiscard]] std::span<const NodeInfo> outputs() const;
  /// How the model nested its outputs, as JSON.
  [[nodiscard]] const std::string& output_structure() const;

  [[nodiscard]] std::size_t weight_bytes() const;
  /// The memory for the features of all layers and for the outputs, which was planned from the capacities.
  [[nodiscard]] std::size_t workspace_bytes() const;
  /// A workspace from the context's allocator.
  [[nodiscard]] Array make_workspace(const Context& context) const;

  /// Runs one frame. The workspace is any array of `workspace_bytes()` or more on the network's device, aligned as an
  /// `Allocator` aligns, and overlaps no input. Sites, maps and scratch space come from the context's allocator.
  ///
  /// Bad inputs, among them coordinates outside the grid, throw `std::invalid_argument`. Neither that nor an overflow
  /// affects later frames. On a GPU this waits for the stream once for each level, to read its number of rows.
  [[nodiscard]] FrameResult run(const Context& context, const View& workspace, const std::vector<View>& inputs,
                                const RunOptions& options = {}) const;

 private:
  explicit Network(std::shared_ptr<const detail::network::Program> program) : program_(std::move(program)) {}

  std::shared_ptr<const detail::network::Program> program_;
};

}  // namespace tapconv
