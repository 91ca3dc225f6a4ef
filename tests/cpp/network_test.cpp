// Networks on every device, against the float64 reference; their memory plan; and their files.

#include <algorithm>
#include <cmath>
#include <future>
#include <set>
#include <system_error>

#include "core/network/memory_plan.h"
#include "devices.h"
#include "network_file.h"
#include "support.h"

namespace tapconv::test {
namespace {

constexpr int kIn = 3, kOut = 5, kRelu = 1;

Shape grid() { return {6, 8, 10}; }
Shape all(std::int64_t extent) { return {extent, extent, extent}; }

struct Input {
  Cloud cloud;
  Values features;
};

Input make_input(std::int64_t rows, int seed) {
  std::mt19937 random(seed);
  return {{grid(), random_coords(grid(), rows, Repeats::kAllowed, random)}, small_integers(rows * kIn, random)};
}

/// A residual layer, a strided one, and its dense form as a plane. On small integers, every sum is exact.
class Backbone {
 public:
  DType dtype = DType::kFloat32;
  int fine_capacity = 300, coarse_capacity = 100;

  [[nodiscard]] Body body() const {
    const Tensor same(dtype, {kIn, 3, 3, 3, kIn}, same_);
    const Tensor down(dtype, {kOut, 2, 2, 2, kIn}, down_);
    const Tensor bias(dtype, {kOut}, bias_);
    Body body;
    body.add(9).add("coords", "input", grid(), grid(), 2, fine_capacity).add("features", "input", 0, dtype, kIn);
    body.add("submanifold_map", "same", 0, all(3), all(1), 0);
    body.add("conv", "same", 2, 1, same.view(), 0, 1, /*residual*/ 1, 1, kRelu, 0.0);
    body.add("reached_sites", "down", 0, all(2), all(2), all(0), all(1), 0, coarse_capacity);
    body.add("conv_map", "down", 0, 4, all(2), all(2), all(0), all(1), 0, 0, 0);
    body.add("conv", "down", 5, 3, down.view(), 1, bias.view(), 1, 0, 0, 0.0);
    body.add("to_dense", "dense", 4, 6).add("reshape", "plane", 7, Shape{2, kOut * 3, 4, 5});
    return body.add(3, "plane", 8, "features", 6, "coords", 4, "null");
  }

  [[nodiscard]] std::vector<Values> expect(const Input& input) const {
    const std::vector<std::int32_t>& fine = input.cloud.coords;
    const Wiring same(grid(), all(3), all(1), fine);
    const auto rows = static_cast<std::size_t>(input.cloud.rows());
    Values block = reference(same, kIn, kIn, 1, {input.features, same_, Values(kIn), Values(rows * kIn)}).output;
    for (std::size_t i = 0; i < block.size(); ++i)
      block[i] = round_to(dtype, std::max(block[i] + input.features[i], 0.0));

    std::set<std::array<std::int32_t, 4>> parents;
    for (std::size_t i = 0; i < fine.size(); i += 4)
      parents.insert({fine[i], fine[i + 1] / 2, fine[i + 2] / 2, fine[i + 3] / 2});
    Cloud coarse{{3, 4, 5}, {}};
    for (const auto& site : parents) coarse.coords.insert(coarse.coords.end(), site.begin(), site.end());
    const Wiring down(input.cloud, coarse, {all(2), all(2), all(0), all(1)});
    Values features = reference(down, kIn, kOut, 1, {block, down_, bias_, Values(parents.size() * kOut)}).output;

    Values plane(std::size_t{2} * kOut * 60);
    auto value = features.begin();
    for (const auto& [sample, z, y, x] : parents) {
      for (int channel = 0; channel < kOut; ++channel, ++value) {
        plane[(sample * kOut + channel) * 60 + z * 20 + y * 5 + x] = *value = round_to(dtype, *value);
      }
    }
    return {plane, features, Values(coarse.coords.begin(), coarse.coords.end())};
  }

 private:
  std::mt19937 random_{0};
  Values same_ = small_integers(kIn * 27 * kIn, random_), down_ = small_integers(kOut * 8 * kIn, random_);
  Values bias_ = small_integers(kOut, random_);
};

/// What one thread needs to run a network.
struct Runner {
  Network network;
  Session session{network.device()};
  Array workspace = network.make_workspace(session.context());

  [[nodiscard]] FrameResult run(const Input& input) const {
    const Tensor host(network.inputs()[0].dtype, {input.cloud.rows(), kIn}, input.features);
    const Array features = session.upload(host.view());
    const Array coords = session.upload(input.cloud.sites().coords);
    return network.run(session.context(), workspace.view, {features.view, coords.view});
  }

  [[nodiscard]] std::vector<Values> values(const Input& input) const {
    std::vector<Values> values;
    for (const View& output : run(input).outputs()) values.push_back(session.download(output));
    return values;
  }
};

class NetworkOn : public testing::TestWithParam<Device> {
 protected:
  [[nodiscard]] Network load(const Backbone& backbone) const {
    return Network::from_bytes({}, backbone.body().file(), GetParam());
  }
};

INSTANTIATE_TEST_SUITE_P(EachDevice, NetworkOn, testing::ValuesIn(devices()),
                         [](const auto& test) { return test.param == Device::cpu() ? "cpu" : "cuda"; });

TEST_P(NetworkOn, FramesOfEverySizeMatchTheReference) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    Backbone backbone;
    backbone.dtype = dtype;
    backbone.coarse_capacity = 120;
    const Runner runner{load(backbone)};
    for (const int rows : {300, 0, 1, 77}) {
      const Input input = make_input(rows, rows);
      const std::vector<Values> expected = backbone.expect(input);
      EXPECT_EQ(runner.values(input), expected) << to_string(dtype) << ", " << rows << " rows";
      EXPECT_EQ(std::ranges::count(expected[0], 0.0) < std::ssize(expected[0]), rows > 0);
    }
  }
}

TEST_P(NetworkOn, AnOverflowNamesItsLevelAndCountAndTheNextFrameIsRight) {
  const Backbone backbone;
  const Runner runner{load(backbone)};
  EXPECT_EQ(
      to_string(runner.run(make_input(301, 0)).overflow().value()),
      "the frame has 301 sites on level 0 (input), whose capacity is 300: export the network with a larger max_sites");

  const Input scattered = make_input(300, 0);
  const FrameResult result = runner.run(scattered);
  const Overflow overflow = result.overflow().value();
  EXPECT_EQ(std::tie(overflow.level, overflow.name, overflow.capacity), std::tuple(1, "down", 100));
  EXPECT_EQ(overflow.rows, std::ssize(backbone.expect(scattered)[2]) / 4);
  EXPECT_THROW(std::ignore = result.outputs(), std::overflow_error);

  EXPECT_EQ(runner.values(make_input(90, 1)), backbone.expect(make_input(90, 1)));
}

TEST_P(NetworkOn, OutputsKeepTheirPlacesInTheWorkspace) {
  const Runner runner{load({})};
  const std::vector<View> first = runner.run(make_input(90, 1)).outputs();
  const std::vector<View> second = runner.run(make_input(10, 2)).outputs();
  const std::vector<View> buffers = runner.network.output_buffers(runner.workspace.view);
  const auto* begin = runner.workspace.view.as<char>();
  for (std::size_t i = 0; i < first.size(); ++i) {
    EXPECT_EQ(first[i].data, second[i].data);
    EXPECT_EQ(first[i].data, buffers[i].data);
    EXPECT_EQ(buffers[i].shape, runner.network.outputs()[i].shape);
    EXPECT_GE(first[i].as<char>() - begin, 0);
    EXPECT_LE(first[i].as<char>() - begin + first[i].bytes(), runner.network.workspace_bytes());
  }
}

TEST_P(NetworkOn, OneGraphServesEveryFrame) {
  Backbone backbone;
  backbone.dtype = DType::kFloat16;
  const Runner runner{load(backbone)};
  const Session& session = runner.session;
  // What lies beyond a frame's rows is left from earlier frames, and at first is neither finite nor in the grid.
  const Array features = session.upload(Tensor(backbone.dtype, {300, kIn}, Values(300UL * kIn, NAN)).view());
  const Array coords = session.upload(Tensor(DType::kInt32, {300, 4}, Values(300UL * 4, 99)).view());
  const Array count = session.upload(Tensor(DType::kInt32, {1}).view());
  Context context = session.context();
  if (GetParam() != Device::cpu()) context.allocator = [](std::size_t, Device) -> Buffer { throw std::bad_alloc(); };
  const auto replay = session.capture([&] {
    runner.network.enqueue(context, runner.workspace.view, {features.view, coords.view},
                           {.rows = count.view.as<std::int32_t>()});
  });
  const auto frame = [&](const Input& input, double rows) {
    session.overwrite(features.view, Tensor(backbone.dtype, {input.cloud.rows(), kIn}, input.features).view());
    session.overwrite(coords.view, input.cloud.sites().coords);
    session.overwrite(count.view, Tensor(DType::kInt32, {1}, {rows}).view());
    replay();
    return runner.network.result(context, runner.workspace.view);
  };
  for (const int rows : {18, 90, 0, 1, 64, 63}) {
    const Input input = make_input(rows, rows);
    const std::vector<Values> expected = backbone.expect(input);
    std::vector<Values> values;
    for (const View& output : frame(input, rows).outputs()) values.push_back(session.download(output));
    EXPECT_EQ(values, expected) << rows << " rows";
    EXPECT_EQ(session.download(runner.network.level_rows(runner.workspace.view)),
              (Values{1.0 * rows, static_cast<double>(expected[2].size()) / 4}));

    EXPECT_EQ(frame(make_input(300, 0), 300).overflow().value().level, 1);
    EXPECT_EQ(frame(input, 301).overflow().value().rows, 301);
    EXPECT_TRUE(refuses([&] { std::ignore = frame(input, -1); }, "count of rows is -1"));
  }
}

TEST_P(NetworkOn, ACountBeyondTheInputsIsRefused) {
  const Runner runner{load({})};
  const Array features = runner.session.upload(Tensor(DType::kFloat32, {30, kIn}).view());
  const Array coords = runner.session.upload(make_input(30, 0).cloud.sites().coords);
  const Array count = runner.session.upload(Tensor(DType::kInt32, {1}, {31}).view());
  runner.network.enqueue(runner.session.context(), runner.workspace.view, {features.view, coords.view},
                         {.rows = count.view.as<std::int32_t>()});
  EXPECT_TRUE(refuses([&] { std::ignore = runner.network.result(runner.session.context(), runner.workspace.view); },
                      "count of rows is 31, but its inputs have fewer"));
}

TEST_P(NetworkOn, AWorkspaceWithoutAFrameHasNoResult) {
  const Runner runner{load({})};
  const Context& context = runner.session.context();
  EXPECT_TRUE(refuses([&] { std::ignore = runner.network.result(context, runner.workspace.view); }, "holds no frame"));
  const Shape& shape = runner.workspace.view.shape;
  const Array recycled = runner.session.upload(Tensor(DType::kInt32, shape, Values(shape[0], 0x01010101)).view());
  EXPECT_TRUE(refuses([&] { std::ignore = runner.network.result(context, recycled.view); }, "holds no frame"));
}

TEST_P(NetworkOn, TenThousandFramesKeepNoMemory) {
  const Backbone backbone;
  const Runner runner{load(backbone)};
  const std::array inputs{make_input(20, 0), make_input(0, 0), make_input(300, 0), make_input(7, 1)};
  int overflows = 0;
  for (int frame = 0; frame < 10000; ++frame) {
    overflows += runner.run(inputs[frame % inputs.size()]).overflow().has_value();
    ASSERT_EQ(runner.session.lent_bytes(), runner.network.workspace_bytes()) << "after frame " << frame;
  }
  EXPECT_EQ(overflows, 2500);
  EXPECT_EQ(runner.values(inputs[0]), backbone.expect(inputs[0]));
}

TEST_P(NetworkOn, TwoThreadsRunOneNetworkOnTwoStreams) {
  const Backbone backbone;
  const Network network = load(backbone);
  const auto right_frames = [&](int rows) {
    const Runner runner{network};
    const Input input = make_input(rows, rows);
    const std::vector<Values> expected = backbone.expect(input);
    int right = 0;
    for (int frame = 0; frame < 200; ++frame) right += runner.values(input) == expected;
    return right;
  };
  auto other = std::async(std::launch::async, right_frames, 60);
  EXPECT_EQ(right_frames(95), 200);
  EXPECT_EQ(other.get(), 200);
}

TEST_P(NetworkOn, BadInputsAreRefusedAndTheNextFrameIsRight) {
  const Backbone backbone;
  const Runner runner{load(backbone)};
  Input input = make_input(30, 0);
  const Array coords = runner.session.upload(input.cloud.sites().coords);
  const Array features = runner.session.upload(Tensor(DType::kFloat32, {30, kIn}).view());
  const auto with = [&](const View& workspace, const std::vector<View>& inputs) {
    return [=, &runner] { std::ignore = runner.network.run(runner.session.context(), workspace, inputs); };
  };
  const View& workspace = runner.workspace.view;
  View small = workspace, shifted = workspace, inside = features.view;
  small.shape = {workspace.shape[0] - 1};
  shifted.data = workspace.as<char>() + 4;
  inside.data = workspace.data;
  EXPECT_TRUE(refuses(with(workspace, {features.view}), "takes features and coords, but was given 1 input"));
  EXPECT_TRUE(refuses(with(workspace, {coords.view, features.view}), "features must be float32, not int32"));
  EXPECT_TRUE(refuses(with(small, {features.view, coords.view}), "but the network needs"));
  EXPECT_TRUE(refuses(with(shifted, {features.view, coords.view}), "must be aligned"));
  EXPECT_TRUE(refuses(with(workspace, {inside, coords.view}), "the workspace overlaps features"));
  input.cloud.coords[4 * 11 + 2] = 8;
  EXPECT_TRUE(refuses([&] { std::ignore = runner.run(input); }, "coords row 11"));
  EXPECT_EQ(runner.values(make_input(30, 0)), backbone.expect(make_input(30, 0)));
}

/// The Python tests compare these files with their models. Here every kind of node runs on each device, as on the CPU.
TEST_P(NetworkOn, StoredFilesRun) {
  std::mt19937 random(0);
  const Cloud cloud{{9, 12, 14}, random_coords({9, 12, 14}, 80, Repeats::kAllowed, random)};
  const Tensor values(DType::kFloat32, {80, 4}, uniform_reals(80 * 4, random));
  for (const char* name : {"segmenter-v1.tap", "detector-v1.tap"}) {
    const auto first_output = [&](Device device) {
      const Runner runner{Network::load({}, stored_path(name), device)};
      const Array features = runner.session.upload(values.view());
      const Array coords = runner.session.upload(cloud.sites().coords);
      std::vector<View> inputs{features.view, coords.view};
      inputs.resize(runner.network.inputs().size());
      const View output = runner.network.run(runner.session.context(), runner.workspace.view, inputs).outputs().front();
      EXPECT_EQ(output.shape, inputs.size() == 2 ? (Shape{80, 3}) : (Shape{1, 6, 8, 3}));
      return runner.session.download(output);
    };
    const Values expected = first_output(Device::cpu());
    EXPECT_TRUE(std::ranges::all_of(expected, [](double value) { return std::isfinite(value) && value != 0; }));
    // The detector's map is rounded to float16.
    EXPECT_TRUE(all_close(first_output(GetParam()), expected,
                          [&](std::size_t i) { return 1e-5 + std::abs(expected[i]) / 1024; }));
  }
}

TEST(Network, DescribesItselfOnTheMetaDevice) {
  const Session session(Device::cpu());
  const Network network = Network::from_bytes(session.context(), Backbone().body().file(), Device::meta());
  EXPECT_EQ(session.lent_bytes(), 0);
  EXPECT_EQ(network.inputs()[0].name + network.inputs()[1].name, "featurescoords");
  EXPECT_EQ(network.inputs()[1].grid, grid());
  const NodeInfo& features = network.outputs()[1];
  EXPECT_EQ(std::tie(features.name, features.level, features.shape), std::tuple("features", 1, Shape{100, kOut}));
  EXPECT_EQ(network.outputs()[0].level, -1);
  EXPECT_EQ(network.weight_bytes(), 1024 + 512 + 256);
}

TEST(Network, ALongChainNeedsTheMemoryOfTwoLayers) {
  Body body;
  body.add(52).add("coords", "", grid(), grid(), 1, 1024).add("features", "", 0, DType::kFloat32, 16);
  for (int node = 2; node < 52; ++node) body.add("pointwise", "", node - 1, 0, 0, kRelu, 0.0, 0);
  EXPECT_EQ(Network::from_bytes({}, body.add(1, "", 51, "").file()).workspace_bytes(),
            256 + 1024 * 4 * 4 + 2 * 1024 * 16 * 4);
}

TEST(MemoryPlan, ArraysThatAreNeededTogetherLieApart) {
  std::mt19937 random(0);
  std::vector<detail::network::Lifetime> arrays;
  std::size_t total = 0;
  for (int step = 0; step < 300; ++step) {
    arrays.push_back({random() % 5000, step, step + static_cast<int>(random() % (step % 10 == 0 ? 100 : 4))});
    total += arrays.back().bytes;
  }
  const auto [offsets, bytes] = detail::network::plan_memory(arrays);
  EXPECT_LT(bytes, total / 10);
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    EXPECT_EQ(offsets[i] % 256, 0);
    EXPECT_LE(offsets[i] + arrays[i].bytes, bytes);
    for (std::size_t j = i + 1; j < arrays.size() && arrays[j].first <= arrays[i].last; ++j) {
      EXPECT_TRUE(offsets[i] + arrays[i].bytes <= offsets[j] || offsets[j] + arrays[j].bytes <= offsets[i])
          << i << " " << j;
    }
  }
}

testing::AssertionResult is_refused(const File& file, std::string_view text, const LoadOptions& options = {}) {
  return refuses([&] { Network::from_bytes({}, file, Device::cpu(), options); }, text);
}

TEST(NetworkFile, EveryTruncationAndEveryChangedByteIsRefused) {
  const File file = Backbone().body().file();
  for (std::size_t place = 1; place < file.size(); ++place) {
    ASSERT_TRUE(is_refused({file.begin(), file.begin() + place}, "truncated")) << place;
    File changed = file;
    changed[place] ^= std::byte{0x10};
    const char* text = place < 8 ? "not a tapconv network" : place < 12 ? "use a newer tapconv" : "the file is ";
    ASSERT_TRUE(is_refused(changed, place < kHeaderBytes ? text : "checksum")) << place;
  }
  EXPECT_TRUE(is_refused({}, "empty"));
  EXPECT_THROW(Network::load({}, stored_path("absent.tap")), std::system_error);
  EXPECT_TRUE(
      refuses([] { Network::load({}, stored_path("networks-v1.pt")); }, "networks-v1.pt: this is not a tapconv"));
}

TEST(NetworkFile, ANodeThatDoesNotFitItsSourcesIsRefusedByName) {
  const auto with = [](const auto&... fields) {
    Body body;
    body.add(4).add("coords", "", grid(), grid(), 1, 100).add("features", "", 0, DType::kFloat32, kIn);
    return body.add("submanifold_map", "", 0, all(1), all(1), 0).add(fields...).add(1, "", 3, "").file();
  };
  const Tensor wide(DType::kFloat32, {2, 1, 1, 1, kIn + 1});
  EXPECT_TRUE(is_refused(with("conv", "stem", 2, 1, wide.view(), 0, 1, 0, 0, 0.0),
                         "node 3 (conv \"stem\") is invalid: input has 3"));
  EXPECT_TRUE(is_refused(with("conv", "", 0, 1), "it needs a map, but node 0 is sites"));
  EXPECT_TRUE(is_refused(with("cast", "", 3, 0), "an earlier node must be between 0 and 2, not 3"));
  EXPECT_TRUE(is_refused(with("slice", "", 1, 2, 2), "channels must be between 1 and 1, not 2"));
  EXPECT_TRUE(is_refused(with("reshape", "", 1, Shape{kIn, 100}), "has a level's rows"));
  EXPECT_TRUE(is_refused(with("regrid", "", 0, Shape{0, 0, 1}, grid(), 1), "is not an order of the axes"));
  EXPECT_TRUE(is_refused(with("regrid", "", 0, Shape{2, 1, 0}, grid(), 1), "does not hold [10, 8, 6]"));
  EXPECT_TRUE(
      is_refused(with("linear", "", 1, DType::kFloat32, Shape{1 << 20, 1 << 20}), "does not fit the rest of the file"));
  EXPECT_TRUE(is_refused(with("submanifold_map", "", 0, all(1), all(1), 0), "is a map"));
  EXPECT_TRUE(is_refused(with("attention", ""), "no such kind of node"));
}

TEST(NetworkFile, MoreMemoryThanTheLimitIsRefusedBeforeAnyIsTaken) {
  Backbone backbone;
  EXPECT_TRUE(is_refused(backbone.body().file(), "bytes, but max_bytes is 1000", {1000}));
  backbone.fine_capacity = 1 << 30;
  const Context context{.allocator = [](std::size_t, Device) -> Buffer { throw std::bad_alloc(); }, .parallel_for = {}};
  EXPECT_TRUE(refuses([&] { Network::from_bytes(context, backbone.body().file()); }, "the sites and maps may need"));
  backbone.fine_capacity = 1;
  backbone.coarse_capacity = 1 << 30;
  EXPECT_TRUE(is_refused(backbone.body().file(), "node 6 (conv \"down\") needs 21474836480 bytes"));
}

}  // namespace
}  // namespace tapconv::test
