// Each kind of layer on the CPU, with no Python, on numbers small enough to check by eye.
#include <cstdint>
#include <cstdio>
#include <vector>

#include "tapconv/tapconv.h"

using namespace tapconv;

namespace {

View floats(std::vector<float>& values, Shape shape) { return {values.data(), DType::kFloat32, Device::cpu(), shape}; }

void print(const char* name, const std::vector<float>& values) {
  std::printf("%s:", name);
  for (const float value : values) std::printf(" %g", value);
  std::printf("\n");
}

void sparse_layers(const Context& context) {
  // Three sites on a line of 8 cells, as (sample, position), with one channel each.
  std::vector<std::int32_t> coords{0, 1, 0, 2, 0, 5};
  const Sites sites{.coords = {coords.data(), DType::kInt32, Device::cpu(), {3, 2}}, .grid = {8}};
  check_sites(context, sites);

  std::vector<float> input{1, 2, 3}, weight{100, 10, 1}, output(3);
  const Map map = submanifold_map(context, sites, /*kernel=*/{3}, /*dilation=*/{1});
  conv(context, map, floats(input, {3, 1}), floats(weight, {1, 3, 1}), /*bias=*/{}, floats(output, {3, 1}));
  print("submanifold", output);  // 12 120 30

  const Geometry halve{.kernel = {2}, .stride = {2}, .padding = {0}, .dilation = {1}};
  const Array reached = reached_sites(context, sites, halve);  // Positions 0, 1 and 2.
  const Sites coarse{reached.view, output_grid(sites.grid, halve)};
  const Map down = conv_map(context, sites, coarse, halve);
  const Map up = down.transposed();  // Back onto `sites`, with nothing to build.

  std::vector<float> pair{10, 1}, halved(3);
  conv(context, down, floats(input, {3, 1}), floats(pair, {1, 2, 1}), /*bias=*/{}, floats(halved, {3, 1}));
  print("strided", halved);  // 1 20 3
  conv(context, up, floats(halved, {3, 1}), floats(pair, {1, 2, 1}), /*bias=*/{}, floats(output, {3, 1}));
  print("inverse", output);  // 1 200 3
}

void dense_layers(const Context& context) {
  std::vector<float> line{1, 2, 3}, taps{100, 10, 1}, out(3);
  const DenseGeometry same{.padding = {1}};
  dense_conv(context, {floats(line, {1, 1, 3})}, {floats(taps, {1, 1, 3})}, {}, {floats(out, {1, 1, 3})}, same);
  print("dense", out);  // 12 123 230

  const auto matrix = [](float* data, int rows, int columns) {
    return MatrixView{data, DType::kFloat32, Device::cpu(), rows, columns, /*row_stride=*/columns, /*column_stride=*/1};
  };
  float product = 0;
  tiled_matmul(context, {{matrix(&line[0], 1, 2), matrix(&line[2], 1, 1)}},
               {{matrix(&taps[0], 2, 1)}, {matrix(&taps[2], 1, 1)}}, {{matrix(&product, 1, 1)}});
  print("tiled", {product});  // 123
}

}  // namespace

int main() {
  const Context context;
  sparse_layers(context);
  dense_layers(context);
}
