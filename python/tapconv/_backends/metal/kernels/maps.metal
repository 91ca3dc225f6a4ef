// Building a map: a hash table of the input's sites, each output row's neighbours, and each slab's taps.
#include "common.h"
#include "geometry.h"

// The hash table has 2^bits buckets, at most half of them used, and is probed linearly. A bucket holds a row, whose
// coordinates are its key, because Metal has no 64-bit compare-and-swap.
constant constexpr int kEmpty = -1;

inline uint first_bucket(Site site, int bits) {
  const uint golden_ratio = 0x9e3779b1u;
  uint mixed = uint(site.sample) * golden_ratio;
  TAPCONV_UNROLL for (int axis = 0; axis < kAxes; ++axis) {
    mixed = ((mixed ^ mixed >> 15) + uint(site.position[axis])) * golden_ratio;
  }
  return mixed >> (32 - bits);
}

inline uint next_bucket(uint bucket, int bits) { return (bucket + 1) & ~0u >> (32 - bits); }

// A bucket keeps the site that claimed it, and ends with that site's lowest row. Which bucket a site gets depends on
// the threads' timing, but what a lookup finds does not.
kernel void hash_sites(device atomic_int* buckets,  // [2^bits], all empty
                       const device int* coords, constant Sites& sites, constant int& bits, constant int& first_job,
                       uint job [[threadgroup_position_in_grid]], uint index [[thread_index_in_threadgroup]]) {
  const long row = item_of(first_job, job, index);
  if (row >= sites.rows) return;
  const Site site = site_of(coords, row, sites);
  if (!is_inside(site, sites)) return;

  uint bucket = first_bucket(site, bits);
  int owner = kEmpty;
  while (!atomic_compare_exchange_weak_explicit(buckets + bucket, &owner, int(row), memory_order_relaxed,
                                                memory_order_relaxed)) {
    if (owner == kEmpty) continue;  // A weak exchange may fail for no reason.
    if (is_same_site(site_of(coords, owner, sites), site)) {
      atomic_fetch_min_explicit(buckets + bucket, int(row), memory_order_relaxed);
      return;
    }
    bucket = next_bucket(bucket, bits);
    owner = kEmpty;
  }
}

// The lowest row at a site, or -1.
inline int find_row(Site site, const device int* buckets, int bits, const device int* coords, constant Sites& sites) {
  if (!is_inside(site, sites)) return -1;
  for (uint bucket = first_bucket(site, bits);; bucket = next_bucket(bucket, bits)) {
    const int row = buckets[bucket];
    if (row == kEmpty || is_same_site(site_of(coords, row, sites), site)) return row;
  }
}

constant constexpr int kKeyBits = 31;

// Also gives each row a key to sort by: the place in the Gray code of its mask of taps. Rows with like masks then share
// a slab. The taps of a large kernel share the key's bits.
kernel void find_neighbors(device int* neighbors,  // [outputs.rows, taps]
                           device int* keys,       // [outputs.rows]
                           const device int* output_coords, constant Sites& outputs, const device int* input_coords,
                           constant Sites& inputs, const device int* buckets, constant int& bits,
                           constant Stencil& stencil, constant int& first_job,
                           uint job [[threadgroup_position_in_grid]], uint index [[thread_index_in_threadgroup]]) {
  const long row = item_of(first_job, job, index);
  if (row >= outputs.rows) return;
  const Site site = site_of(output_coords, row, outputs);
  const bool inside = is_inside(site, outputs);

  const int taps_per_bit = ceil_div(stencil.taps, kKeyBits);
  int key = 0;
  for (int tap = 0; tap < stencil.taps; ++tap) {
    const int source = inside ? find_row(source_of(site, tap, stencil), buckets, bits, input_coords, inputs) : -1;
    neighbors[row * stencil.taps + tap] = source;
    if (source >= 0) key |= 1 << tap / taps_per_bit;
  }
  for (int distance = 1; distance < kKeyBits; distance *= 2) key ^= key >> distance;
  keys[row] = key;
}

struct Table {
  int rows, taps;
};

// A mask has a byte for each tap, so that a kernel may have any number of them.
kernel void mask_slabs(device uchar* slab_masks,     // [slabs, taps]: whether any of the slab's rows has the tap
                       const device int* neighbors,  // [rows, taps]
                       const device int* order,      // [rows]
                       constant Table& table, constant int& first_job, uint job [[threadgroup_position_in_grid]],
                       uint index [[thread_index_in_threadgroup]]) {
  const long at = item_of(first_job, job, index), first_slot = at / table.taps * kSlab, tap = at % table.taps;
  if (first_slot >= table.rows) return;
  bool found = false;
  for (long slot = first_slot; !found && slot < first_slot + kSlab && slot < table.rows; ++slot) {
    found = neighbors[long(order[slot]) * table.taps + tap] >= 0;
  }
  slab_masks[at] = uchar(found);
}
