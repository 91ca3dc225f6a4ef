// Between weights as a model stores them and as the library reads them.
#pragma once

#include <utility>
#include <vector>

#include "core/ops/blocks.h"
#include "tensor.h"

namespace tapconv::python {

/// Those of a contiguous array.
Shape strides_of(const Shape& shape);

/// Requires that the array holds all that these strides reach from its element `first`.
void check_reach(const View& array, const Shape& shape, const Shape& strides, std::int64_t first);

/// Collects copies that may rearrange and cast, so that a GPU makes them all in one launch. Their tensors are
/// contiguous and lie on one device. Nothing is read before `run`.
class WeightCopies {
 public:
  /// Reads `from` as an array of this `shape` and these `strides`, and writes it to `to`, from element `first` on.
  View gather(const Operand& from, const Shape& shape, const Shape& strides, const Operand& to, std::int64_t first = 0);
  /// The reverse, for all of `from`.
  void scatter(const Operand& from, const Shape& strides, const Operand& to);
  void clear(const Operand& to);

  void run(Device device) const;

 private:
  void add(const Operand* from, const Shape& from_strides, const Operand& to, const Shape& to_strides,
           std::int64_t first, const Shape& shape);

  std::vector<detail::WeightCopy> copies_;
  std::vector<nb::object> sources_;
  std::vector<std::pair<nb::object, nb::object>> left_to_pytorch_;  // Each target and any source.
};

}  // namespace tapconv::python
