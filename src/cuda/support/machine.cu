// The GPU as the machine of core/generic/machine.h: one thread a step.

#include "cuda/support/machine.h"

#include <bit>
#include <cstdint>
#include <type_traits>

#include "core/generic/machine.h"
#include "cuda/maps/map.h"
#include "cuda/maps/sort.h"
#include "cuda/support/elements.cuh"
#include "cuda/support/runtime.h"

namespace tapconv::cuda {
namespace {

template <class Step>
__global__ void run_steps(std::int64_t count, const __grid_constant__ Step step) {
  if (const std::int64_t index = thread_index(); index < count) step(index);
}

template <class KeyOf>
struct WriteKey {
  KeyOf key_of;
  std::uint64_t* keys;
  int* indices;

  constexpr void operator()(std::int64_t index) const {
    keys[index] = key_of(index);
    indices[index] = static_cast<int>(index);
  }
};

template <class Fold>
struct FoldInputs {
  Fold fold;
  Table table;

  __device__ void operator()(std::int64_t step) const {
    const auto [slot, column] = fold.share(step);
    const int row = table.outputs[slot];
    if (row < 0) return;
    typename Fold::Partial total;
    for (int tap = 0; tap < table.taps; ++tap) {
      if (const int source = *table.at(tap, slot); source >= 0) fold.add(total, row, column, source);
    }
    fold.finish(total, row, column);
  }
};

template <class Fold>
struct FoldReaders {
  Fold fold;
  Adjoint adjoint;

  __device__ void operator()(std::int64_t step) const {
    const typename Fold::Share share = fold.share(step);
    const int row = adjoint.table.outputs[share.list];
    if (row < 0) return;
    typename Fold::Partial total;
    adjoint.for_each_tap(share.list, [&](int /*tap*/, int reader, Repeats::Span span) {
      fold.add(total, row, share.column, reader);
      for (int i = 0; i < span.count; ++i) fold.add(total, row, share.column, adjoint.repeats.rows[span.first + i]);
    });
    fold.finish(total, row, share.column);
  }
};

class Machine {
 public:
  explicit Machine(Queue& queue) : queue_(queue) {}

  template <class T>
  T* scratch(std::int64_t count) {
    return queue_.scratch<T>(count);
  }

  [[nodiscard]] Array array(DType dtype, const Shape& shape) const {
    Array array{{nullptr, dtype, queue_.device(), shape}, nullptr};
    if (array.view.bytes() > 0) array.memory = queue_.allocate(array.view.bytes());
    array.view.data = array.memory.get();
    return array;
  }

  void clear(const View& view) const { queue_.fill(view.data, 0, view.bytes()); }

  void transfer(const void* from, void* to, std::size_t bytes) const {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue_.stream()));
    queue_.wait();
  }

  template <class Step>
  void each(std::int64_t count, const Step& step) const {
    queue_.launch(run_steps<Step>, count, count, step);
  }

  template <class KeyOf>
  detail::Sorted sort(int count, std::int64_t largest, const KeyOf& key_of) {
    if (count == 0) return {};
    // The second halves of `keys` and `indices` receive the sorted result.
    auto* keys = scratch<std::uint64_t>(std::int64_t{2} * count);
    auto* indices = scratch<int>(std::int64_t{2} * count);
    each(count, WriteKey<KeyOf>{key_of, keys, indices});
    const auto bits = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(largest | 1)));
    sort_pairs<std::uint64_t>(queue_, keys, indices, keys + count, indices + count, count, bits);
    return {reinterpret_cast<const std::int64_t*>(keys + count), indices + count, count};
  }

  int accumulate(int* values, int count) {
    inclusive_sum(queue_, values, count);
    return queue_.read(values + count - 1);
  }

  template <class Body>
  static void with_features(DType dtype, const Body& body) {
    with_element(dtype, [&]<class Element>(Element) {
      body(std::type_identity<detail::Chunks<Element, SumOf<Element>, Vector<Element>::kSize>>{});
    });
  }

  template <class Fold>
  void fold_map(const detail::MapData& data, const Fold& fold) const {
    const DeviceMap& map = device_map(data);
    if (fold.gradient) return each(fold.steps(map.adjoint.table.slots), FoldReaders<Fold>{fold, map.adjoint});
    each(fold.steps(map.table.slots), FoldInputs<Fold>{fold, map.table});
  }

 private:
  Queue& queue_;
};

struct Runner {
  template <class Job>
  static detail::ResultOf<Job> run(const Context& context, Device device, const Job& job) {
    Queue queue(context, device);
    Machine machine(queue);
    return detail::execute(machine, job);
  }
};

}  // namespace

void add_generic_jobs(detail::Backend& backend) { detail::add_generic_jobs<Runner>(backend); }

}  // namespace tapconv::cuda
