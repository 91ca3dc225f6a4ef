// A run of blocks, each `activation(norm(conv(input)) + residual)`, as one call each way. A small layer spends most of
// its time on the way from Python and back.
//
// The run's values are numbered: first its inputs, and then each block's output. Only the last is a result.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "epilogue.h"
#include "module.h"
#include "tapconv/conv.h"
#include "tapconv/norm.h"

namespace tapconv::python {

class Blocks {
 public:
  /// The values that are the input and any residual, the groups, the algorithm, whether the norm is training, its
  /// momentum and eps, and the epilogue.
  using StepFields =
      std::tuple<int, std::optional<int>, int, Algorithm, bool, std::optional<double>, double, EpilogueFields>;
  /// Whether TF32 is allowed, the kernel and the splits.
  using OptionsFields = std::tuple<bool, std::string_view, int>;
  /// A block without a map multiplies each row by its weight, which is then [C_in, C_out].
  using Maps = std::vector<const Map*>;

  /// Each block's weight and bias, and its norm's.
  static constexpr int kParameters = 4;
  /// Each norm's running mean and variance, and its count of batches.
  static constexpr int kBuffers = 3;

  Blocks(int inputs, const std::vector<StepFields>& steps);

  /// `operands` are the inputs and then the parameters. Returns the result and, if it `saves`, what `backward` needs.
  /// That starts with the `operands` and the blocks' outputs, of which those that it does not need are None.
  [[nodiscard]] std::pair<Tensor, nb::list> forward(const Maps& maps, const nb::tuple& operands,
                                                    const nb::list& buffers, const OptionsFields& options,
                                                    bool saves) const;

  /// The `wanted` gradients of the operands. It drops each of the `saved` as soon as it can.
  [[nodiscard]] nb::list backward(const Maps& maps, const nb::list& saved, const Tensor& output_grad,
                                  const std::vector<bool>& wanted, const OptionsFields& options) const;

 private:
  struct Step {
    int input;
    std::optional<int> residual;
    int groups;
    Algorithm algorithm;
    bool training;
    std::optional<double> momentum;
    double eps;
    Epilogue epilogue;

    /// A ReLU's gradient reads the output, which the next layer keeps anyway. Other activations read the residual.
    [[nodiscard]] bool keeps_output() const { return residual && epilogue.activation == Activation::kRelu; }
    [[nodiscard]] bool keeps_residual() const {
      return residual && epilogue.activation != Activation::kNone && !keeps_output();
    }
  };
  struct Value {
    int last_reader = -1;
    int first_keeper = -1;  ///< The first block whose gradients read it.
  };
  class Parameters;

  [[nodiscard]] int size() const { return static_cast<int>(steps_.size()); }
  [[nodiscard]] int operand_count() const { return inputs_ + kParameters * size(); }

  int inputs_;
  std::vector<Step> steps_;
  std::vector<Value> values_;
};

}  // namespace tapconv::python
