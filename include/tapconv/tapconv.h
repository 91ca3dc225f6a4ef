// The whole public interface.
#pragma once

#include "tapconv/context.h"
#include "tapconv/conv.h"
#include "tapconv/curves.h"
#include "tapconv/dense.h"
#include "tapconv/dense_conv.h"
#include "tapconv/epilogue.h"
#include "tapconv/kernel_options.h"
#include "tapconv/lookup.h"
#include "tapconv/network.h"
#include "tapconv/norm.h"
#include "tapconv/reduce.h"
#include "tapconv/runtime.h"
#include "tapconv/sites.h"
#include "tapconv/tiled_matmul.h"
#include "tapconv/view.h"
#include "tapconv/voxelize.h"
