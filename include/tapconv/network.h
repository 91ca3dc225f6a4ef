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
  FrameResult(std::vector<View> outputs, std::vector<std::int64_t> level_rows)
      : outputs_(std::move(outputs)), level_rows_(std::move(level_rows)) {}
  explicit FrameResult(Overflow overflow) : overflow_(std::move(overflow)) {}

  [[nodiscard]] const std::optional<Overflow>& overflow() const { return overflow_; }
  /// `Network::output_buffers`, cut to this frame's rows. After an overflow this throws `std::overflow_error`, which
  /// describes it.
  [[nodiscard]] std::vector<View> outputs() const;
  /// The frame's sites on each level. Empty after an overflow.
  [[nodiscard]] const std::vector<std::int64_t>& level_rows() const { return level_rows_; }

 private:
  std::vector<View> outputs_;
  std::vector<std::int64_t> level_rows_;
  std::optional<Overflow> overflow_;
};

struct LoadOptions {
  /// The most bytes that each of these may take: the file, the workspace, and all sites and maps at their capacities.
  /// A network that needs more is refused before anything is allocated for it.
  std::int64_t max_bytes = std::int64_t{16} << 30;
};

struct RunOptions {
  bool allow_tf32 = false;  ///< As in `ConvOptions`.
  /// If set, the frame is only this many of the inputs' first rows. The count lies on the network's device and is read
  /// in the stream's order, so each replay of a CUDA graph may have another.
  const std::int32_t* rows = nullptr;
  /// If set, is called after each node's work has been queued, with its index in `nodes()`.
  std::function<void(std::size_t node)> after_node{};
};

/// Immutable and cheap to copy. Any number of threads may run one at once, each with its own workspace and stream.
class Network {
 public:
  /// Checks the whole network, and copies its weights into memory from the context's allocator. On a GPU this waits for
  /// the stream, which must outlive the network, and runs an empty frame. On the meta device nothing is allocated.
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
  /// The memory for the sites and features of all layers and, on a GPU, for maps and scratch space. It was planned from
  /// the capacities.
  [[nodiscard]] std::size_t workspace_bytes() const;
  /// A workspace from the context's allocator.
  [[nodiscard]] Array make_workspace(const Context& context) const;

  /// Queues one frame on a GPU, or runs it on the CPU. It reads nothing back, so it can be captured in a CUDA graph.
  /// The workspace is any array of `workspace_bytes()` or more on the network's device, aligned as an `Allocator`
  /// aligns, and overlaps no input. Inputs of the wrong shape, dtype or device throw `std::invalid_argument`.
  ///
  /// The CPU takes maps and scratch space from the context's allocator. A GPU uses it only to voxelise more points than
  /// the workspace has room for.
  void enqueue(const Context& context, const View& workspace, const std::vector<View>& inputs,
               const RunOptions& options = {}) const;
  /// Waits for the stream, and says what the workspace's last frame gave. Coordinates outside the grid, and a count of
  /// rows that the inputs do not have, throw `std::invalid_argument`. Neither that nor an overflow affects later
  /// frames.
  [[nodiscard]] FrameResult result(const Context& context, const View& workspace) const;
  /// `enqueue` and then `result`.
  [[nodiscard]] FrameResult run(const Context& context, const View& workspace, const std::vector<View>& inputs,
                                const RunOptions& options = {}) const;

  /// Where every frame leaves its outputs: contiguous arrays with the shapes of `outputs()`, for other work on the
  /// stream to read. Rows beyond the frame's are unspecified. Only `result` says whether the frame was valid.
  [[nodiscard]] std::vector<View> output_buffers(const View& workspace) const;
  /// Where every frame leaves its number of sites on each level: int32 [levels]. A level that overflows has none.
  [[nodiscard]] View level_rows(const View& workspace) const;

 private:
  explicit Network(std::shared_ptr<const detail::network::Program> program) : program_(std::move(program)) {}

  std::shared_ptr<const detail::network::Program> program_;
};

}  // namespace tapconv
