// The nodes of layers: convolutions, products, pooling and norms.

#include <algorithm>
#include <array>
#include <vector>

#include "core/check.h"
#include "core/generic/arrays.h"
#include "core/generic/group_norm.h"
#include "core/network/copies.h"
#include "core/network/node_reader.h"
#include "tapconv/conv.h"
#include "tapconv/dense.h"
#include "tapconv/dense_conv.h"
#include "tapconv/lookup.h"
#include "tapconv/norm.h"
#include "tapconv/reduce.h"

namespace tapconv::detail::network {
namespace {

int read_groups(NodeReader& in) { return static_cast<int>(in.integer("groups", 1, kMaxChannels)); }

Reduction read_reduction(NodeReader& in) {
  constexpr std::array kCodes{Reduction::kSum, Reduction::kMean, Reduction::kMax};
  return kCodes[in.integer("a reduction", 0, std::ssize(kCodes) - 1)];
}

/// Scratch space with an index for each row of `like`.
Array row_indices(const Frame& frame, const View& like) {
  return run(frame.context, frame.device, Allocate{DType::kInt32, {like.shape[0], 1}});
}

Array sample_indices(const Frame& frame, NodeId sites) {
  Array samples = row_indices(frame, frame.view(sites));
  copy_channels(frame.context, frame.view(sites), 0, samples.view, 0, 1);
  return samples;
}

Node read_conv(NodeReader& in) {
  const Source map = in.map();
  const Source input = in.features(map.input_level);
  const Weight weight = in.weight();
  const std::optional<Weight> bias = in.optional_weight();
  const int groups = read_groups(in);
  const Value value = array_value(input.dtype, {map.shape[0], weight.shape[0]}, map.level);
  const StoredEpilogue epilogue = in.epilogue(value);
  in.add_products(map, weight.shape[0] * weight.shape.back());
  return {value, [=](Frame& frame) {
            conv(frame.context, frame.map(map.id), frame.view(input.id), frame.view(weight), frame.view(bias),
                 frame.result(), {.groups = groups, .allow_tf32 = frame.options.allow_tf32}, epilogue.in(frame));
          }};
}

/// A matrix as one sample of a pointwise convolution, whose cells are the rows.
View as_line(View matrix) {
  matrix.shape = {1, matrix.shape[1], matrix.shape[0]};
  return matrix;
}

Node read_linear(NodeReader& in) {
  const Source input = in.array();
  Weight weight = in.weight();
  require(input.shape.rank() == 2 && weight.shape.rank() == 2, "a linear layer needs two matrices, not ", input.shape,
          " and ", weight.shape);
  weight.shape = {weight.shape[0], weight.shape[1], 1};
  const std::optional<Weight> bias = in.optional_weight();
  const Value value = with_channels(input, weight.shape[0]);
  const StoredEpilogue stored = in.epilogue(value);
  return {value, [=](Frame& frame) {
            if (frame.result().shape[0] == 0) return;
            Epilogue epilogue = stored.in(frame);
            if (epilogue.residual) epilogue.residual = as_line(*epilogue.residual);
            dense_conv(frame.context, {as_line(frame.view(input.id)), Layout::kChannelsLast}, {frame.view(weight)},
                       frame.view(bias), {as_line(frame.result()), Layout::kChannelsLast}, {},
                       {.allow_tf32 = frame.options.allow_tf32}, epilogue);
          }};
}

DenseGeometry read_dense_geometry(NodeReader& in) {
  return {in.shape(), in.shape(), in.shape(), in.shape(), read_groups(in)};
}

Node read_dense_conv(NodeReader& in) {
  const Source input = in.array();
  const Weight weight = in.weight();
  const std::optional<Weight> bias = in.optional_weight();
  const DenseGeometry geometry = read_dense_geometry(in);
  const Value value = array_value(input.dtype, dense_output_shape(input.shape, weight.shape, geometry));
  const StoredEpilogue epilogue = in.epilogue(value);
  return {value, [=](Frame& frame) {
            dense_conv(frame.context, {frame.view(input.id)}, {frame.view(weight)}, frame.view(bias), {frame.result()},
                       geometry, {.allow_tf32 = frame.options.allow_tf32}, epilogue.in(frame));
          }};
}

/// The input gradient of the convolution that takes this node's result to its input.
Node read_dense_conv_transpose(NodeReader& in) {
  const Source input = in.array();
  const Weight weight = in.weight();
  const DenseGeometry geometry = read_dense_geometry(in);
  return {array_value(input.dtype, in.shape()), [=](Frame& frame) {
            dense_conv_grads(frame.context, {}, DenseView{frame.view(weight)}, {frame.view(input.id)},
                             {.input = DenseView{frame.result()}}, geometry, {.allow_tf32 = frame.options.allow_tf32});
          }};
}

Node read_pool(NodeReader& in) {
  const Source map = in.map();
  const Source input = in.features(map.input_level);
  const Reduction reduction = read_reduction(in);
  return {array_value(input.dtype, {map.shape[0], input.shape[1]}, map.level), [=](Frame& frame) {
            reduce(frame.context, frame.map(map.id), reduction, frame.view(input.id), frame.result());
          }};
}

Node read_global_pool(NodeReader& in) {
  const Source sites = in.sites();
  const Source input = in.features(sites.level);
  const Reduction reduction = read_reduction(in);
  return {array_value(input.dtype, {sites.batch_size, input.shape[1]}), [=](Frame& frame) {
            const Array samples = sample_indices(frame, sites.id);
            reduce(frame.context, RowTable{samples.view, {}, /*scatters=*/true}, reduction, frame.view(input.id),
                   frame.result());
          }};
}

Node read_upsample(NodeReader& in) {
  const Source parents = in.sites();
  const Source input = in.features(parents.level);
  const Source children = in.sites();
  const Shape scale = in.shape();
  return {array_value(input.dtype, {children.shape[0], input.shape[1]}, children.level), [=](Frame& frame) {
            const Array rows = row_indices(frame, frame.result());
            find_rows(frame.context, frame.sites(parents.id), frame.view(children.id), scale, rows.view,
                      parents.batch_size);
            reduce(frame.context, RowTable{rows.view, {}}, Reduction::kSum, frame.view(input.id), frame.result());
          }};
}

Node read_layer_norm(NodeReader& in) {
  const Source input = in.array();
  const std::optional<Weight> weight = in.optional_weight();
  const std::optional<Weight> bias = in.optional_weight();
  const double eps = in.real();
  const Value value = array_value(in.dtype(), input.shape, input.level);
  const StoredEpilogue epilogue = in.epilogue(value);
  return {value, [=](Frame& frame) {
            layer_norm(frame.context, frame.view(input.id), frame.result(), {frame.view(weight), frame.view(bias), eps},
                       epilogue.in(frame));
          }};
}

/// The result first holds the squared deviations, which keeps a large mean from cancelling the variance's digits.
Node read_group_norm(NodeReader& in) {
  const Source sites = in.sites();
  const Source input = in.features(sites.level);
  const int groups = read_groups(in);
  const double eps = in.real();
  require(input.dtype == DType::kFloat32 || input.dtype == DType::kFloat64, "it takes no ", input.dtype);
  require(input.shape[1] % groups == 0, input.shape[1], " channels do not divide into ", groups, " groups");
  require(eps >= 0, "eps must not be negative, but is ", eps);
  const Shape per_sample = array_value(input.dtype, {sites.batch_size, input.shape[1]}).shape;
  const auto normalize = [=](Frame& frame) {
    const Array samples = sample_indices(frame, sites.id);
    const auto group_means = [&](const View& values) {
      Array means = run(frame.context, frame.device, Allocate{input.dtype, per_sample});
      reduce(frame.context, RowTable{samples.view, {}, /*scatters=*/true}, Reduction::kMean, values, means.view);
      run(frame.context, frame.device, AverageGroups{means.view, groups});
      return means;
    };
    const Array means = group_means(frame.view(input.id));
    Deviations deviations{frame.view(input.id), samples.view, means.view, {}, eps, frame.result()};
    run(frame.context, frame.device, deviations);
    const Array variances = group_means(frame.result());
    deviations.variances = variances.view;
    run(frame.context, frame.device, deviations);
  };
  const std::int64_t statistics_bytes = 2 * std::min(per_sample.volume(), kMaxCells >> 8) * size_of(input.dtype);
  return {array_value(input.dtype, input.shape, input.level), normalize, Storage::kPlanned, statistics_bytes};
}

Node read_to_dense(NodeReader& in) {
  const Source sites = in.sites();
  const Source input = in.features(sites.level);
  std::array<std::int64_t, 2 + kMaxDimensions> extents{sites.batch_size, input.shape[1]};
  std::ranges::copy(sites.grid, extents.begin() + 2);
  return {array_value(input.dtype, Shape(std::span(extents).first(2 + sites.grid.rank()))),
          [=](Frame& frame) { to_dense(frame.context, frame.view(sites.id), frame.view(input.id), frame.result()); }};
}

}  // namespace

std::span<const NodeKind> layer_kinds() {
  static constexpr auto kKinds = std::to_array<NodeKind>({
      {"conv", read_conv},
      {"linear", read_linear},
      {"dense_conv", read_dense_conv},
      {"dense_conv_transpose", read_dense_conv_transpose},
      {"pool", read_pool},
      {"global_pool", read_global_pool},
      {"upsample", read_upsample},
      {"layer_norm", read_layer_norm},
      {"group_norm", read_group_norm},
      {"to_dense", read_to_dense},
  });
  return kKinds;
}

}  // namespace tapconv::detail::network
