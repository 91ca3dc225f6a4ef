// Sites, grids and kernels on four axes. The host puts the axes that a layer lacks last, with an extent of one.

constant constexpr int kAxes = 4;

// A tensor of coordinates, [rows, 1 + dimensions], or only a grid. A row outside the grid has no site.
struct Sites {
  int rows, dimensions, last_sample, extents[kAxes];
};

struct Site {
  int sample, position[kAxes];
};

// input = output * stride - padding + tap * dilation, with input and output exchanged if it is transposed. The host's
// checks keep these sums within an int for any position in its grid.
struct Stencil {
  int taps, transposed, size[kAxes], stride[kAxes], padding[kAxes], dilation[kAxes];
};

inline Site site_of(const device int* coords, long row, constant Sites& sites) {
  const device int* values = coords + row * (1 + sites.dimensions);
  Site site;
  site.sample = values[0];
  TAPCONV_UNROLL for (int axis = 0; axis < kAxes; ++axis) {
    site.position[axis] = axis < sites.dimensions ? values[1 + axis] : 0;
  }
  return site;
}

inline bool is_inside(Site site, constant Sites& sites) {
  bool inside = site.sample >= 0 && site.sample <= sites.last_sample;
  TAPCONV_UNROLL for (int axis = 0; axis < kAxes; ++axis) {
    inside = inside && site.position[axis] >= 0 && site.position[axis] < sites.extents[axis];
  }
  return inside;
}

inline bool is_same_site(Site left, Site right) {
  bool same = left.sample == right.sample;
  TAPCONV_UNROLL for (int axis = 0; axis < kAxes; ++axis) same = same && left.position[axis] == right.position[axis];
  return same;
}

// The input cell that an output site reads through a tap. If there is none, the result lies outside the input's grid.
inline Site source_of(Site site, int tap, constant Stencil& stencil) {
  TAPCONV_UNROLL for (int axis = kAxes - 1; axis >= 0; --axis) {
    const int shift = tap % stencil.size[axis] * stencil.dilation[axis] - stencil.padding[axis];
    const int stride = stencil.stride[axis];
    tap /= stencil.size[axis];
    if (stencil.transposed) {
      const int scaled = site.position[axis] - shift;
      site.position[axis] = scaled >= 0 && scaled % stride == 0 ? scaled / stride : -1;
    } else {
      site.position[axis] = site.position[axis] * stride + shift;
    }
  }
  return site;
}
