// A network on a GPU, as one CUDA graph that serves every scan.
// Usage: replay NET.tap SCAN.bin ...

#include <cuda_runtime.h>
#include <tapconv/network.h>

#include <iostream>
#include <stdexcept>

#include "read_scan.h"

using namespace tapconv;

constexpr std::int64_t kMaxPoints = 400'000;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

int main(int argc, char** argv) try {
  if (argc < 3) throw std::runtime_error("usage: replay NET.tap SCAN.bin ...");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  Context context;
  context.stream = stream;

  // Once: room for the largest frame and for its count of rows, and a graph that reads both.
  const Network network = Network::load(context, argv[1], Device::cuda());
  const Array workspace = network.make_workspace(context);
  View points{nullptr, DType::kFloat32, Device::cuda(), {kMaxPoints, network.inputs()[0].shape[1]}};
  std::int32_t* count = nullptr;
  check(cudaMalloc(&points.data, points.bytes()));
  check(cudaMalloc(&count, sizeof(*count)));
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t frame = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  network.enqueue(context, workspace.view, {points}, {.rows = count});
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&frame, graph));

  for (int index = 2; index < argc; ++index) {
    const std::vector<float> scan = read_scan(argv[index], points.shape[1]);
    if (std::ssize(scan) > points.shape.volume()) throw std::runtime_error("the scan has too many points");
    const auto rows = static_cast<std::int32_t>(std::ssize(scan) / points.shape[1]);

    // For each frame.
    check(cudaMemcpyAsync(points.data, scan.data(), scan.size() * sizeof(float), cudaMemcpyDefault, stream));
    check(cudaMemcpyAsync(count, &rows, sizeof(rows), cudaMemcpyDefault, stream));
    check(cudaGraphLaunch(frame, stream));
    const FrameResult result = network.result(context, workspace.view);
    if (result.overflow()) throw std::runtime_error(to_string(*result.overflow()));
    std::cout << rows << " points give " << result.level_rows()[0] << " voxels\n";
  }
} catch (const std::exception& error) {
  std::cerr << "replay: " << error.what() << '\n';
  return 1;
}
