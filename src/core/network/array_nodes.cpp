// The nodes that work on each element alone, or only move elements.

#include <array>
#include <vector>

#include "core/check.h"
#include "core/generic/arrays.h"
#include "core/network/copies.h"
#include "core/network/node_reader.h"

namespace tapconv::detail::network {
namespace {

/// A dense array has a row for each channel of each sample.
View as_matrix(View view) {
  if (view.shape.rank() == 2) return view;
  const std::int64_t rows = view.shape[0] * view.shape[1];
  view.shape = {rows, view.shape.volume() / rows};
  return view;
}

Value like(const Value& input) { return array_value(input.dtype, input.shape, input.level); }

Node read_pointwise(NodeReader& in) {
  const Source input = in.array();
  const std::optional<Weight> affine = in.optional_weight();
  if (affine) {
    const DType sums = input.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
    check_channel_limit("its input", input.shape[1]);
    require(affine->dtype == sums && affine->shape == Shape{input.shape[1], 2}, "its factors and addends must be ",
            sums, " [", input.shape[1], ", 2], not ", affine->dtype, " ", affine->shape);
  }
  const StoredEpilogue stored = in.epilogue(input);
  const bool sigmoid = in.flag();
  return {like(input), [=](Frame& frame) {
            const Epilogue epilogue = stored.in(frame);
            const auto residual = epilogue.residual ? std::optional(as_matrix(*epilogue.residual)) : std::nullopt;
            run(frame.context, frame.device,
                Pointwise{as_matrix(frame.view(input.id)), as_matrix(frame.result()), residual, frame.view(affine),
                          input.shape.rank() > 2, Activator(epilogue), sigmoid, frame.used_rows(input.id)});
          }};
}

Node read_cast(NodeReader& in) {
  const Source input = in.array();
  return {array_value(in.dtype(), input.shape, input.level), [input = input.id](Frame& frame) {
            run(frame.context, frame.device,
                Cast{as_matrix(frame.view(input)), as_matrix(frame.result()), frame.used_rows(input)});
          }};
}

Node read_concatenate(NodeReader& in) {
  const int count = in.count();
  require(count > 0, "it has nothing to concatenate");
  const Source first = in.array();
  std::vector<NodeId> parts{first.id};
  std::int64_t channels = first.shape[1];
  while (std::ssize(parts) < count) {
    const Source part = in.array();
    require(part.dtype == first.dtype && part.level == first.level &&
                with_channels(part, 1).shape == with_channels(first, 1).shape,
            "nodes ", first.id, " and ", part.id, " differ in more than their channels");
    parts.push_back(part.id);
    channels += part.shape[1];
  }
  return {with_channels(first, channels), [parts](Frame& frame) {
            std::int64_t channel = 0;
            for (const NodeId id : parts) {
              const View part = frame.view(id);
              copy_channels(frame.context, part, 0, frame.result(), channel, part.shape[1], frame.used_rows(id));
              channel += part.shape[1];
            }
          }};
}

Node read_slice(NodeReader& in) {
  const Source input = in.array();
  const std::int64_t first = in.integer("the first channel", 0, input.shape[1] - 1);
  const std::int64_t count = in.integer("the number of channels", 1, input.shape[1] - first);
  return {with_channels(input, count), [=, input = input.id](Frame& frame) {
            copy_channels(frame.context, frame.view(input), first, frame.result(), 0, count, frame.used_rows(input));
          }};
}

Source read_dense(NodeReader& in) {
  const Source input = in.array();
  require(input.level == kNoLevel, "it needs an array of a fixed shape, but node ", input.id, " has a level's rows");
  return input;
}

Node read_reshape(NodeReader& in) {
  const Source input = read_dense(in);
  const Shape shape = in.shape();
  require(shape.volume() == input.shape.volume(), "an array of shape ", input.shape, " cannot become ", shape);
  return {array_value(input.dtype, shape), [](Frame& /*frame*/) {}, Storage::kShared};
}

Node read_permute(NodeReader& in) {
  const Source input = read_dense(in);
  const Shape axes = in.shape();
  return {array_value(input.dtype, permuted(input.shape, axes)), [axes, input = input.id](Frame& frame) {
            copy_permuted(frame.context, frame.view(input), axes, frame.result());
          }};
}

}  // namespace

std::span<const NodeKind> array_kinds() {
  static constexpr auto kKinds = std::to_array<NodeKind>({
      {"pointwise", read_pointwise},
      {"cast", read_cast},
      {"concatenate", read_concatenate},
      {"slice", read_slice},
      {"reshape", read_reshape},
      {"permute", read_permute},
  });
  return kKinds;
}

}  // namespace tapconv::detail::network
