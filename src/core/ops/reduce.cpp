// Validates reductions and their gradients.

#include "tapconv/reduce.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "core/check.h"
#include "core/generic/reduce.h"

namespace tapconv {
namespace {

using detail::Argument;
using detail::check_apart;
using detail::check_array;
using detail::require;

void check_links(const Map& map, Reduction /*reduction*/, const Argument& input, const Argument& output) {
  require(input.view.device == map.device(), input.name, " is on ", input.view.device, ", but the sites are on ",
          map.device());
  for (const auto& [side, rows] : {std::pair{input, map.input_rows()}, std::pair{output, map.output_rows()}}) {
    require(side.view.shape[0] == rows, side.name, " has ", side.view.shape[0], " rows, but the map has ", rows);
  }
}

void check_links(const RowTable& table, Reduction reduction, const Argument& input, const Argument& output) {
  const Argument rows{"rows", table.rows};
  detail::check_table(rows, "links");
  const Shape& shape = table.rows.shape;
  require(std::max(shape.volume(), shape[1]) <= kMaxRows, "rows has shape ", shape, ", but the limit is ", kMaxRows,
          " links");
  check_array(rows, DType::kInt32, {(table.scatters ? input : output).view.shape[0], shape[1]}, input);
  if (!table.weights) return;
  require(reduction == Reduction::kSum, "only a sum takes weights");
  const DType dtype = input.view.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  check_array({"weights", *table.weights}, dtype, shape, input);
}

void check_written(const Argument& result, const Links& links, const Argument& operand) {
  check_apart(result, operand);
  const auto* table = std::get_if<RowTable>(&links);
  if (table != nullptr) check_apart(result, {"rows", table->rows});
  if (table != nullptr && table->weights) check_apart(result, {"weights", *table->weights});
}

/// `input` and `output` are those of the reduction, or their gradients.
detail::FoldArguments checked_reduction(const Links& links, Reduction reduction, bool gradient, const Argument& input,
                                        const Argument& output, const std::optional<View>& counts_or_argmax) {
  const Argument& from = gradient ? output : input;
  const Argument& to = gradient ? input : output;
  require(reduction <= Reduction::kMax, "unknown reduction ", static_cast<int>(reduction));
  detail::check_floating(from.name, from.view.dtype);
  detail::check_table(from, "channels");
  detail::check_table(to, "channels");
  detail::check_channel_limit(from.name, from.view.shape[1]);
  check_array(to, from.view.dtype, {to.view.shape[0], from.view.shape[1]}, from);
  std::visit([&](const auto& chosen) { check_links(chosen, reduction, input, output); }, links);
  check_written(to, links, from);

  if (!counts_or_argmax) {
    require(!gradient || reduction == Reduction::kSum, "the gradient of a mean or maximum needs counts_or_argmax");
  } else {
    require(reduction != Reduction::kSum, "a sum takes no counts_or_argmax");
    const Shape& shape = output.view.shape;
    check_array({"counts_or_argmax", *counts_or_argmax}, DType::kInt32,
                reduction == Reduction::kMax ? shape : Shape{shape[0]}, from);
    check_apart(to, {"counts_or_argmax", *counts_or_argmax});
    if (!gradient) check_written({"counts_or_argmax", *counts_or_argmax}, links, from);
  }
  return {links, reduction, gradient, from.view, to.view, counts_or_argmax.value_or(View{})};
}

}  // namespace

void reduce(const Context& context, const Links& links, Reduction reduction, const View& input, const View& output,
            const std::optional<View>& counts_or_argmax) {
  detail::run(context, input.device,
              detail::Reduce{
                  checked_reduction(links, reduction, false, {"input", input}, {"output", output}, counts_or_argmax)});
}

void reduce_grad(const Context& context, const Links& links, Reduction reduction, const View& output_grad,
                 const View& input_grad, const std::optional<View>& counts_or_argmax) {
  const auto* map = std::get_if<Map>(&links);
  require(map == nullptr || map->data().reversible, "the gradient of a reduction needs a reversible map");
  detail::run(context, output_grad.device,
              detail::ReduceGrad{checked_reduction(links, reduction, true, {"input_grad", input_grad},
                                                   {"output_grad", output_grad}, counts_or_argmax)});
}

}  // namespace tapconv
