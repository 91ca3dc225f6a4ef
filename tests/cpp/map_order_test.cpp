// Whether a GPU orders a map's rows changes no result.

#include "devices.h"

namespace tapconv::test {
namespace {

constexpr std::int64_t kInputs = 8, kOutputs = 16;

void expect_reference(Device device, const Wiring& wiring, const MapOptions& options, std::mt19937& random) {
  const Session session(device);
  const Context& context = session.context();
  const Array from = session.upload(wiring.input.sites().coords), to = session.upload(wiring.output.sites().coords);
  const Sites input{from.view, wiring.input.grid}, output{to.view, wiring.output.grid};
  const Geometry& geometry = wiring.geometry;
  const Map map = wiring.submanifold ? submanifold_map(context, input, geometry.kernel, geometry.dilation, options)
                                     : conv_map(context, input, output, geometry, options);

  const Shape x_shape{wiring.input.rows(), kInputs}, y_shape{wiring.output.rows(), kOutputs};
  const Shape w_shape{kOutputs, geometry.kernel[0], geometry.kernel[1], geometry.kernel[2], kInputs};
  const Operands operands{small_integers(x_shape.volume(), random), small_integers(w_shape.volume(), random),
                          Values(kOutputs), small_integers(y_shape.volume(), random)};
  const Results expected = reference(wiring, kInputs, kOutputs, 1, operands);
  const auto given = [&](const Shape& shape, const Values& values) {
    return session.upload(Tensor(DType::kFloat32, shape, values).view());
  };
  const auto blank = [&](const Shape& shape) { return session.upload(Tensor(DType::kFloat32, shape).view()); };
  const Array x = given(x_shape, operands.input), w = given(w_shape, operands.weight), y = blank(y_shape);
  conv(context, map, x.view, w.view, {}, y.view);
  EXPECT_TRUE(all_equal(session.download(y.view), expected.output));
  if (!options.reversible) return;

  const Array dy = given(y_shape, operands.output_grad), dx = blank(x_shape), dw = blank(w_shape);
  conv_grads(context, map, x.view, w.view, dy.view, {.input = dx.view, .weight = dw.view});
  EXPECT_TRUE(all_equal(session.download(dx.view), expected.input_grad));
  EXPECT_TRUE(all_equal(session.download(dw.view), expected.weight_grad));
}

TEST(MapOrder, ChangesNoResult) {
  std::mt19937 random(1);
  const Shape grid{9, 10, 11};
  for (const Device device : devices()) {
    for (const Repeats repeats : {Repeats::kNone, Repeats::kAllowed}) {
      for (const std::int64_t products : {0, 1, 1 << 30}) {
        for (const bool reversible : {false, true}) {
          SCOPED_TRACE(testing::Message() << to_string(device) << ", " << products << " products");
          const MapOptions options{.reversible = reversible, .pair_products = products};
          for (const Shape& kernel : {Shape{3, 3, 3}, Shape{5, 5, 3}}) {
            expect_reference(device, {grid, kernel, {1, 1, 1}, random_coords(grid, 700, repeats, random)}, options,
                             random);
          }
          expect_reference(device, random_wiring(3, repeats, Repeats::kNone, random), options, random);
          expect_reference(device, random_wiring(3, Repeats::kNone, repeats, random), options, random);
        }
      }
    }
  }
}

}  // namespace
}  // namespace tapconv::test
