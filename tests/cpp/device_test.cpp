// The device interface: what each back end supports, the meta device, and the log of plans.

#include <stdexcept>
#include <string>

#include "core/jobs.h"
#include "support.h"

namespace tapconv::test {
namespace {

View floats(const Shape& shape) { return {nullptr, DType::kFloat32, Device::meta(), shape}; }
View ints(const Shape& shape) { return {nullptr, DType::kInt32, Device::meta(), shape}; }

TEST(Supports, FollowsTheBuild) {
  for (const char* operation :
       {"check_sites",  "reached_sites", "submanifold_map", "conv_map",      "transposed",       "count_pairs",
        "conv",         "conv_grads",    "conv_bias_grad",  "dense_conv",    "dense_conv_grads", "plan_dense_conv",
        "tiled_matmul", "voxelize",      "reduce",          "reduce_grad",   "find_rows",        "find_corners",
        "prune_sites",  "to_dense",      "from_dense",      "nonzero_sites", "encode_sites",     "decode_sites",
        "kernel_names"}) {
    EXPECT_TRUE(supports(Device::cpu(), operation)) << operation;
    EXPECT_TRUE(supports(Device::meta(), operation)) << operation;
    EXPECT_EQ(supports(Device::cuda(), operation), !cuda_architectures().empty()) << operation;
  }
  for (const Device device : {Device::cpu(), Device::cuda(), Device::meta()}) {
    EXPECT_TRUE(refuses([&] { supports(device, "con"); }, "unknown operation \"con\""));
  }
}

TEST(Backend, MayImplementAnySubset) {
  detail::Backend backend("; use the CPU");
  backend.add(+[](const Context&, Device, const detail::CountPairs& job) { return job.map.input_rows; });
  EXPECT_TRUE(backend.supports("count_pairs"));
  EXPECT_FALSE(backend.supports("conv"));
  const detail::MapData map{Device::cpu(), 7, 0, {}};
  EXPECT_EQ(backend.find<detail::CountPairs>(Device::cpu())({}, Device::cpu(), {map}), 7);
  try {
    static_cast<void>(backend.find<detail::Conv>(Device::cuda(1)));
    ADD_FAILURE() << "A job that the back end lacks was found.";
  } catch (const std::runtime_error& error) {
    EXPECT_STREQ(error.what(), "conv is not supported on cuda:1; use the CPU");
  }
}

class Meta : public testing::Test {
 protected:
  static constexpr std::int64_t kRows = 100'000'000;
  const Context context{.allocator = [](std::size_t, Device) -> Buffer { throw std::logic_error("allocated"); },
                        .parallel_for = {}};
  const Sites sites{ints({kRows, 3}), {8, 8}};
  const Geometry halve{{2, 2}, {2, 2}, {0, 0}, {1, 1}};
};

TEST_F(Meta, MapsHaveTheirRowsAndKernel) {
  EXPECT_EQ(check_sites(context, sites), 0);
  EXPECT_EQ(reached_sites(context, sites, halve, 1).view.shape, (Shape{0, 3}));
  const Map same = submanifold_map(context, sites, {3, 5}, {1, 1});
  EXPECT_EQ(same.device(), Device::meta());
  EXPECT_EQ(same.output_rows(), kRows);
  EXPECT_EQ(same.kernel(), (Shape{3, 5}));
  EXPECT_EQ(count_pairs(context, same), 0);

  const Sites coarse{ints({7, 3}), {4, 4}};
  const Map up = conv_map(context, sites, coarse, halve).transposed();
  EXPECT_EQ(up.input_rows(), 7);
  EXPECT_EQ(up.output_rows(), kRows);
  EXPECT_EQ(up.transposed().output_rows(), 7);
  EXPECT_TRUE(refuses([&] { static_cast<void>(same.transposed()); }, "a submanifold map cannot be transposed"));
  EXPECT_TRUE(
      refuses([&] { static_cast<void>(conv_map(context, sites, coarse, halve, {.reversible = false}).transposed()); },
              "`reversible`"));
  EXPECT_TRUE(refuses([&] { conv_map(context, sites, sites, halve); }, "the output grid is [8, 8]"));
  EXPECT_TRUE(refuses([&] { submanifold_map(context, sites, {2, 3}, {1, 1}); }, "odd on every axis"));
}

TEST_F(Meta, ChecksSparseConvolutions) {
  const Map map = submanifold_map(context, sites, {3, 3}, {1, 1});
  const View x = floats({kRows, 4}), w = floats({6, 3, 3, 4}), b = floats({6}), y = floats({kRows, 6});
  EXPECT_NO_THROW(conv(context, map, x, w, b, y, {.kernel = "sm90"}, {y, Activation::kGelu}));
  EXPECT_NO_THROW(conv_grads(context, map, x, w, y, {x, w, b}));
  EXPECT_NO_THROW(conv_bias_grad(context, y, b));
  EXPECT_TRUE(refuses([&] { conv(context, map, floats({5, 4}), w, b, y); }, "input has 5 rows"));
  EXPECT_TRUE(refuses([&] { conv(context, map, x, ints(w.shape), b, y); }, "weight is int32"));
  EXPECT_TRUE(refuses([&] { conv(context, map, x, w, b, y, {.splits = -1}); }, "splits must not be negative"));
  const Tensor on_cpu(DType::kFloat32, {6});
  EXPECT_TRUE(refuses([&] { conv(context, map, x, w, on_cpu.view(), y); }, "bias is on cpu, but output is on meta"));
}

TEST_F(Meta, ChecksDenseConvolutionsAndProducts) {
  const DenseView x{floats({2, 4, 9})}, w{floats({6, 4, 3})}, y{floats({2, 6, 7})};
  EXPECT_NO_THROW(dense_conv(context, x, w, {}, y, {}, {}, {y.view}));
  EXPECT_NO_THROW(dense_conv_grads(context, x, w, y, {x, w, floats({6})}));
  EXPECT_EQ(plan_dense_conv(x, w, {}, y).flops, 2 * (2 * 6 * 7) * (4 * 3));
  EXPECT_TRUE(refuses([&] { dense_conv(context, x, w, {}, x); }, "output must have shape [2, 6, 7]"));

  const auto tile = [](std::int64_t rows, std::int64_t columns, std::int64_t stride) {
    return TileGrid{{{nullptr, DType::kFloat32, Device::meta(), rows, columns, stride, 1}}};
  };
  EXPECT_NO_THROW(tiled_matmul(context, tile(2, 3, 3), tile(3, 4, 4), tile(2, 4, 4)));
  EXPECT_TRUE(
      refuses([&] { tiled_matmul(context, tile(2, 3, 3), tile(5, 4, 4), tile(2, 4, 4)); }, "b[0][0] has 5 rows"));
  EXPECT_TRUE(refuses([&] { tiled_matmul(context, tile(2, 3, 3), tile(3, 4, 4), tile(2, 4, 0)); }, "share an address"));
}

TEST_F(Meta, ChecksTheSharedAlgorithms) {
  const View x = floats({kRows, 4}), y = floats({5, 4}), dense = floats({2, 4, 8, 8}), points = floats({5, 3});
  const View codes{nullptr, DType::kInt64, Device::meta(), {kRows}};
  const RowTable table{ints({5, 2}), {}};
  EXPECT_NO_THROW(reduce(context, table, Reduction::kMax, x, y, ints({5, 4})));
  EXPECT_NO_THROW(reduce_grad(context, table, Reduction::kSum, y, x));
  EXPECT_NO_THROW(find_rows(context, sites, points, {1, 1}, ints({5, 1})));
  EXPECT_NO_THROW(find_corners(context, sites, points, ints({5, 4}), y));
  EXPECT_NO_THROW(to_dense(context, sites.coords, x, dense));
  EXPECT_NO_THROW(from_dense(context, sites.coords, dense, x));
  EXPECT_NO_THROW(encode_sites(context, Curve::kHilbert, sites, 2, codes));
  EXPECT_NO_THROW(decode_sites(context, Curve::kHilbert, codes, sites));
  EXPECT_EQ(prune_sites(context, sites, ints({kRows})).rows.view.shape, (Shape{0, 1}));
  EXPECT_EQ(nonzero_sites(context, dense).view.shape, (Shape{0, 3}));
  EXPECT_TRUE(refuses([&] { reduce_grad(context, table, Reduction::kMean, y, x); }, "needs counts_or_argmax"));
  EXPECT_TRUE(refuses([&] { find_corners(context, sites, points, ints({5, 8}), y); }, "rows must have shape [5, 4]"));
  EXPECT_TRUE(refuses([&] { to_dense(context, sites.coords, y, dense); }, "features must have shape"));
}

TEST_F(Meta, VoxelsHaveTheGridOfTheirBounds) {
  const Bounds bounds{{0, 0, -1}, {4, 2, 1}};
  const Voxels voxels = voxelize(context, floats({9, 5}), {1, 1, 0.5}, bounds);
  EXPECT_EQ(voxels.grid, (Shape{4, 2, 4}));
  EXPECT_EQ(voxels.coords.view.shape, (Shape{0, 4}));
  EXPECT_EQ(voxels.features.view.shape, (Shape{0, 5}));
  EXPECT_EQ(voxels.point_rows.view.shape, Shape{9});
  EXPECT_EQ(voxelize(context, floats({9, 5}), {1, 1, 1}).grid, (Shape{1, 1, 1}));
  EXPECT_TRUE(refuses([&] { voxelize(context, floats({9, 5}), {1e-12, 1, 1}, bounds); }, "use larger voxels"));
}

TEST(Log, NamesTheOperationAndTheInstructionSet) {
  std::vector<std::string> lines;
  Context context;
  context.log = [&](std::string_view line) { lines.emplace_back(line); };
  const Tensor x(DType::kFloat32, {1, 1}, {2}), w(DType::kFloat32, {1, 1, 1}, {3}), y(DType::kFloat32, {1, 1});
  const Tensor dense(DType::kFloat32, {1, 1, 1});
  conv(context, Wiring({4}, {1}, {1}, {0, 2}).map(context), x.view(), w.view(), {}, y.view(), {.kernel = "base"});
  dense_conv(context, {w.view()}, {w.view()}, {}, {dense.view()});
  EXPECT_EQ(lines, (std::vector<std::string>{"conv on cpu: baseline",
                                             "dense_conv on cpu: " + kernel_names(Device::cpu())[0]}));
}

}  // namespace
}  // namespace tapconv::test
