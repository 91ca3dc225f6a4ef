// The norms and their folding, on values whose results can be worked out by hand.

#include "support.h"

namespace tapconv::test {
namespace {

constexpr DType kFloat = DType::kFloat32;

testing::AssertionResult are_near(const Tensor& actual, const Values& expected) {
  return all_close(actual.values(), expected, [](std::size_t /*index*/) { return 1e-6; });
}

TEST(BatchNorm, TrainsWithAResidualAndAnActivation) {
  const Tensor input(kFloat, {2, 2}, {1, 10, 3, 2}), residual(kFloat, {2, 2}, {0, 1, 1, 5});
  const Tensor weight(kFloat, {2}, {2, 3}), mean(kFloat, {2}, {0, 0}), variance(kFloat, {2}, {0, 0});
  const Tensor output(kFloat, {2, 2}), statistics(kFloat, {2, 2});
  const BatchNorm norm{{.weight = weight.view(), .eps = 0}, {{mean.view(), variance.view(), {}, 0.5}}, true};
  const Epilogue epilogue{residual.view(), Activation::kRelu};
  batch_norm({}, input.view(), output.view(), norm, epilogue, statistics.view());
  EXPECT_TRUE(are_near(output, {0, 4, 3, 2}));
  EXPECT_TRUE(are_near(statistics, {2, 6, 1, 0.25}));
  EXPECT_TRUE(are_near(mean, {1, 3}));
  EXPECT_TRUE(are_near(variance, {1, 16}));

  const Tensor grad(kFloat, {2, 2}, {1, 2, 3, 4}), of_residual(kFloat, {2, 2}), of_weight(kFloat, {2});
  batch_norm_grads({}, input.view(), statistics.view(), grad.view(),
                   {.residual = of_residual.view(), .weight = of_weight.view()}, norm, epilogue);
  EXPECT_TRUE(are_near(of_residual, {0, 2, 3, 4}));
  EXPECT_TRUE(are_near(of_weight, {3, -2}));
}

TEST(BatchNorm, FoldsWithTheBiasBeforeIt) {
  const Tensor mean(kFloat, {2}, {1, 2}), variance(kFloat, {2}, {3, 15}), bias(kFloat, {2}, {5, 0});
  const Tensor result(kFloat, {2, 2});
  const NormToFold norm{{{.eps = 1}, {{mean.view(), variance.view()}}}, bias.view(), result.view()};
  fold_batch_norms({}, {&norm, 1});
  EXPECT_TRUE(are_near(result, {0.5, 2, 0.25, -0.5}));
}

TEST(LayerNorm, RoundsToTheOutputsDType) {
  const Tensor input(kFloat, {2, 2}, {1, 3, 10, 2}), bias(kFloat, {2}, {0.5, 0}), output(DType::kFloat16, {2, 2});
  layer_norm({}, input.view(), output.view(), {.bias = bias.view(), .eps = 0});
  EXPECT_TRUE(are_near(output, {-0.5, 1, 1.5, -1}));
  EXPECT_TRUE(refuses([&] { layer_norm({}, input.view(), output.view(), {.weight = input.view()}); }, "weight"));
}

}  // namespace
}  // namespace tapconv::test
