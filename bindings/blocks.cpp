#include "blocks.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/geometry.h"
#include "core/network/heap.h"
#include "core/ops/blocks.h"
#include "identity_map.h"
#include "weight_copies.h"

namespace tapconv::python {
namespace {

using detail::require;

/// Parts of one allocation start on a multiple of this many elements.
constexpr std::int64_t kAlignment = 128;

/// Features that are no longer needed become the next result of their shape, which spares the allocator's time.
class Features {
 public:
  explicit Features(Operand like) : like_(std::move(like)) {}

  Operand take(const Shape& shape) {
    std::erase_if(spare_, [&](const Operand& spare) { return spare.view.shape != shape; });
    if (spare_.empty()) return new_operand(like_, shape);
    Operand taken = std::move(spare_.back());
    spare_.pop_back();
    return taken;
  }

  void give_back(Operand& features) { spare_.push_back(std::exchange(features, {})); }

 private:
  Operand like_;
  std::vector<Operand> spare_;
};

/// Runs a call's operations. On a GPU their small scratch arrays come from one block of memory.
class Runner {
 public:
  Runner(Device device, bool has_scratch)
      : device_(device),
        outer_(current_context(device)),
        memory_(has_scratch && device.kind == Device::Kind::kCuda ? outer_.allocator(kBytes, device) : nullptr),
        heap_(outer_, {static_cast<std::byte*>(memory_.get()), memory_ ? kBytes : 0}) {}

  template <class Operation, class... Arguments>
  void operator()(Operation operation, const Arguments&... arguments) const {
    run_in(memory_ ? heap_.context() : outer_, device_, operation, arguments...);
  }

 private:
  static constexpr std::size_t kBytes = 1 << 20;

  Device device_;
  Context outer_;
  Buffer memory_;
  detail::network::Heap heap_;
};

ConvOptions to_options(int groups, Algorithm algorithm, const Blocks::OptionsFields& fields) {
  const auto& [allow_tf32, kernel, splits] = fields;
  return {groups, algorithm, allow_tf32, kernel, splits};
}

}  // namespace

/// The blocks' parameters in the form that the library reads. One launch makes all copies.
class Blocks::Parameters {
 public:
  struct Block {
    Operand stored_weight;
    std::optional<Operand> stored_bias, norm_weight, norm_bias;
    View weight;
    std::optional<View> bias;
    Shape strides;                ///< Of `weight` within `stored_weight`.
    std::int64_t statistics = 0;  ///< Where its two values for each channel start, among those of all blocks.

    [[nodiscard]] std::int64_t channels() const { return weight.shape[0]; }
    [[nodiscard]] Affine affine(double eps) const { return {view_of(norm_weight), view_of(norm_bias), eps}; }
  };

  /// The biases are left as they are unless they are `added`.
  Parameters(const Blocks& run, const Maps& maps, nb::handle operands, const Operand& features, bool added) {
    require(std::ssize(maps) == run.size(), "there must be a map or None for each block");
    std::vector<std::tuple<const Operand*, const Shape*, View*>> copied;
    blocks_.reserve(run.size());
    for (int index = 0; index < run.size(); ++index) {
      const auto at = [&](int i) -> nb::object { return operands[run.inputs_ + kParameters * index + i]; };
      Block& block = blocks_.emplace_back(to_operand(at(0), "weight"), to_optional_operand(at(1), "bias"),
                                          to_optional_operand(at(2), "weight"), to_optional_operand(at(3), "bias"));
      block.weight = block.stored_weight.view;
      block.bias = view_of(block.stored_bias);
      const Shape stored = block.weight.shape;
      require(stored.rank() >= 2, "weight must have two axes or more, not ", stored);
      block.strides = maps[index] != nullptr ? strides_of(stored) : Shape{1, 1, stored[1]};
      if (maps[index] == nullptr) block.weight.shape = {stored[1], 1, stored[0]};
      if (maps[index] == nullptr || block.weight.dtype != features.view.dtype)
        copied.emplace_back(&block.stored_weight, &block.strides, &block.weight);
      if (added && block.bias && block.stored_bias && block.bias->dtype != features.view.dtype)
        copied.emplace_back(&*block.stored_bias, nullptr, &*block.bias);
      block.statistics = std::exchange(statistics_, statistics_ + detail::round_up(2 * block.channels(), kAlignment));
    }
    if (copied.empty()) return;

    const auto room = [](const View* view) { return detail::round_up(view->shape.volume(), kAlignment); };
    std::int64_t first = 0;
    for (const auto& [from, strides, view] : copied) first += room(view);
    memory_ = new_operand(features, {first});
    WeightCopies copies;
    for (const auto& [from, strides, view] : copied) {
      first -= room(view);
      *view =
          copies.gather(*from, view->shape, strides != nullptr ? *strides : strides_of(view->shape), memory_, first);
    }
    copies.run(features.view.device);
  }

  const Block& operator[](int index) const { return blocks_[index]; }
  /// How many values the statistics of all blocks take.
  [[nodiscard]] std::int64_t statistics() const { return statistics_; }

 private:
  std::vector<Block> blocks_;
  Operand memory_;
  std::int64_t statistics_ = 0;
};

Blocks::Blocks(int inputs, const std::vector<StepFields>& steps) : inputs_(inputs), values_(std::max(inputs, 0)) {
  require(inputs > 0 && !steps.empty(), "a run needs an input and a block");
  for (const auto& [input, residual, groups, algorithm, training, momentum, eps, epilogue] : steps) {
    const int index = size();
    const Step& step =
        steps_.emplace_back(input, residual, groups, algorithm, training, momentum, eps, to_epilogue({}, epilogue));
    const auto read = [&](int number, bool keeps) {
      Value& value = values_.at(number);
      value.last_reader = index;
      if (keeps && value.first_keeper < 0) value.first_keeper = index;
    };
    read(input, true);
    if (residual) read(*residual, step.keeps_residual());
    values_.push_back({.first_keeper = step.keeps_output() ? index : -1});
  }
}

std::pair<Tensor, nb::list> Blocks::forward(const Maps& maps, const nb::tuple& operands, const nb::list& buffers,
                                            const OptionsFields& options, bool saves) const {
  std::vector<Operand> values;
  values.reserve(values_.size());
  for (int index = 0; index < inputs_; ++index) values.push_back(to_operand(operands[index], "input"));
  const Operand& like = values.front();
  const Device device = like.view.device;
  // A norm that is training could change the statistics of a later one.
  const bool folds =
      !saves && std::ranges::all_of(steps_, [](auto& step) { return !step.training && step.groups == 1; });
  const Parameters parameters(*this, maps, operands, like, !folds);
  const DType sums = like.view.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  const Operand statistics = saves || folds ? new_operand(like, {parameters.statistics()}, sums) : Operand{};

  std::vector<NormToFold> norms;
  for (int index = 0; index < size(); ++index) {
    const Step& step = steps_[index];
    const Parameters::Block& block = parameters[index];
    const auto at = [&](int i, const char* name) { return to_optional_view(buffers[kBuffers * index + i], name); };
    NormToFold& norm = norms.emplace_back(BatchNorm{block.affine(step.eps), {}, step.training}, block.bias);
    if (const auto mean = at(0, "running_mean"), variance = at(1, "running_var"); mean && variance)
      norm.norm.running = {*mean, *variance, step.training ? at(2, "num_batches_tracked") : std::nullopt,
                           step.momentum};
    if (folds) norm.result = part_of(statistics.view, block.statistics, {block.channels(), 2});
  }
  const Runner perform(device, !folds);
  if (folds) perform(fold_batch_norms, norms);

  Features features(like);
  std::vector<nb::object> all_sums;
  for (int index = 0; index < size(); ++index) {
    const Step& step = steps_[index];
    const Parameters::Block& block = parameters[index];
    const Operand& input = values[step.input];
    const Map map = maps[index] != nullptr ? *maps[index] : identity_map(input);
    const ConvOptions layer = to_options(step.groups, step.algorithm, options);
    Epilogue epilogue = step.epilogue;
    if (step.residual) epilogue.residual = values[*step.residual].view;
    Operand output = features.take({map.output_rows(), block.channels()});
    if (folds) {
      epilogue.norm = norms[index].result;
      perform(conv, map, input.view, block.weight, std::nullopt, output.view, layer, epilogue);
    } else {
      const View summed = output.view;
      detail::Moments moments;
      perform(detail::conv_with_moments, map, input.view, block.weight, block.bias, summed, layer, Epilogue{},
              step.training ? &moments : nullptr);
      std::optional<View> own;
      if (saves) {
        all_sums.push_back(std::exchange(output, features.take(summed.shape)).tensor);
        own = part_of(statistics.view, block.statistics, {2, block.channels()});
      }
      perform(detail::batch_norm_from, summed, output.view, norms[index].norm, epilogue, own, moments);
    }
    values.push_back(std::move(output));
    for (int value = inputs_; value < std::ssize(values); ++value) {
      const auto [last_reader, first_keeper] = values_[value];
      if (last_reader == index && (!saves || first_keeper < 0)) features.give_back(values[value]);
    }
  }

  nb::list saved;
  if (saves) {
    const auto keep = [&](int value, nb::handle tensor) {
      saved.append(values_[value].first_keeper < 0 ? nb::handle(Py_None) : tensor);
    };
    for (int index = 0; index < inputs_; ++index) keep(index, operands[index]);
    for (int index = inputs_; index < operand_count(); ++index) saved.append(operands[index]);
    for (int value = inputs_; value < std::ssize(values); ++value) keep(value, values[value].tensor);
    for (const nb::object& summed : all_sums) saved.append(summed);
    saved.append(statistics.tensor);
  }
  return {Tensor(values.back().tensor), saved};
}

nb::list Blocks::backward(const Maps& maps, const nb::list& saved, const Tensor& output_grad,
                          const std::vector<bool>& wanted, const OptionsFields& options) const {
  require(std::ssize(wanted) == operand_count(), "it must be said of each operand whether its gradient is wanted");
  const auto place_of = [&](int value) { return value < inputs_ ? value : operand_count() + value - inputs_; };
  const auto saved_value = [&](int value) { return to_operand(saved[place_of(value)], "a saved value"); };
  const int first_sums = operand_count() + size();

  std::vector<bool> has_grad(wanted.begin(), wanted.begin() + inputs_);
  for (int index = 0; index < size(); ++index) {
    const Step& step = steps_[index];
    const auto own = wanted.begin() + inputs_ + std::ptrdiff_t{kParameters} * index;
    has_grad.push_back(has_grad[step.input] || (step.residual && has_grad[*step.residual]) ||
                       std::count(own, own + kParameters, true) > 0);
  }

  const Operand like = to_operand(output_grad, "output_grad");
  const Device device = like.view.device;
  const Parameters parameters(*this, maps, saved, like, false);
  const Operand statistics = to_operand(saved[first_sums + size()], "statistics");
  const Runner perform(device, true);
  Features features(like);
  std::vector<Operand> grads(values_.size());
  std::vector<Operand> results(operand_count());
  WeightCopies copies;
  grads.back() = like;
  const auto add_to = [&](int value, Operand& term) {
    if (!grads[value].tensor.is_valid()) return std::swap(grads[value], term);
    grads[value].tensor.attr("add_")(term.tensor);
    features.give_back(term);
  };

  for (int index = size() - 1; index >= 0; --index) {
    const Step& step = steps_[index];
    const Parameters::Block& block = parameters[index];
    const int output = inputs_ + index;
    const int first = inputs_ + kParameters * index;
    if (!grads[output].tensor.is_valid()) continue;
    const auto result = [&](int i, const std::optional<Operand>& parameter) -> std::optional<View> {
      if (!wanted[first + i] || !parameter) return {};
      return (results[first + i] = new_operand(like, parameter->view.shape, parameter->view.dtype)).view;
    };
    // The gradient of a norm that is training sums to zero.
    const bool sums_bias = wanted[first + 1] && !step.training;
    if (step.training && result(1, block.stored_bias)) copies.clear(results[first + 1]);

    Operand of_sums;
    {
      const Operand summed = to_operand(saved[first_sums + index], "sums");
      const Operand other = step.keeps_output()                      ? saved_value(output)
                            : step.keeps_residual() && step.residual ? saved_value(*step.residual)
                                                                     : Operand{};
      Epilogue epilogue = step.epilogue;
      if (step.keeps_residual()) epilogue.residual = other.view;
      Operand of_residual;
      NormGrads norm_grads{.weight = result(2, block.norm_weight), .bias = result(3, block.norm_bias)};
      if (has_grad[step.input] || wanted[first] || sums_bias)
        norm_grads.input = (of_sums = features.take(summed.view.shape)).view;
      if (step.residual && has_grad[*step.residual])
        norm_grads.residual = (of_residual = features.take(summed.view.shape)).view;
      perform(batch_norm_grads, summed.view, part_of(statistics.view, block.statistics, {2, block.channels()}),
              grads[output].view, norm_grads, BatchNorm{block.affine(0), {}, step.training}, epilogue,
              step.keeps_output() ? std::optional(other.view) : std::nullopt);
      if (index + 1 < size()) features.give_back(grads[output]);
      if (step.residual && norm_grads.residual) add_to(*step.residual, of_residual);
      saved[first_sums + index] = saved[place_of(output)] = nb::none();
    }
    if (!of_sums.tensor.is_valid()) continue;

    const Operand input = saved_value(step.input);
    const Map map = maps[index] != nullptr ? *maps[index] : identity_map(input);
    const ConvOptions layer = to_options(step.groups, step.algorithm, options);
    ConvGrads conv_grads;
    Operand of_input;
    Operand addend;
    if (has_grad[step.input]) {
      conv_grads.input = (of_input = features.take(input.view.shape)).view;
      if (detail::takes_addend(map, layer)) std::swap(addend, grads[step.input]);
    }
    // A sum over all rows is never rounded to the features' dtype on its way to another.
    const auto sum_for = [&](int i, const Operand& parameter, const Shape& shape, const Shape& strides) {
      const DType dtype = parameter.view.dtype == like.view.dtype ? like.view.dtype : DType::kFloat32;
      const View stored = result(i, parameter).value_or(View{});
      if (stored.dtype == dtype && stored.shape == shape) return stored;
      const Operand sum = new_operand(like, shape, dtype);
      copies.scatter(sum, strides, results[first + i]);
      return sum.view;
    };
    if (wanted[first]) conv_grads.weight = sum_for(0, block.stored_weight, block.weight.shape, block.strides);
    if (sums_bias && block.stored_bias) conv_grads.bias = sum_for(1, *block.stored_bias, {block.channels()}, {1});
    perform(detail::conv_grads_with, map, input.view, block.weight, of_sums.view, conv_grads, layer,
            detail::GradExtras{addend.tensor.is_valid() ? std::optional(addend.view) : std::nullopt});
    features.give_back(of_sums);
    if (addend.tensor.is_valid()) features.give_back(addend);
    if (conv_grads.input) add_to(step.input, of_input);
    if (values_[step.input].first_keeper == index) saved[place_of(step.input)] = nb::none();
  }
  copies.run(device);

  std::move(grads.begin(), grads.begin() + inputs_, results.begin());
  nb::list tensors;
  for (const Operand& result : results) tensors.append(result.tensor.is_valid() ? result.tensor : nb::none());
  return tensors;
}

void bind_blocks(nb::module_& module) {
  nb::class_<Blocks>(module, "Blocks", nb::is_final(), "See bindings/blocks.h.")
      .def(nb::init<int, const std::vector<Blocks::StepFields>&>(), "inputs"_a, "steps"_a)
      .def("forward", &Blocks::forward, "maps"_a, "operands"_a, "buffers"_a, "options"_a, "saves"_a)
      .def("backward", &Blocks::backward, "maps"_a, "saved"_a, "output_grad"_a, "wanted"_a, "options"_a);
}

}  // namespace tapconv::python
