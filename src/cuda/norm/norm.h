// Batch and layer normalisation.
#pragma once

#include "core/jobs.h"

namespace tapconv::cuda {

void run_batch_norm(const Context& context, Device device, const detail::BatchNormForward& job);
void run_batch_norm_grads(const Context& context, Device device, const detail::BatchNormBackward& job);
void run_fold_batch_norms(const Context& context, Device device, const detail::FoldBatchNorms& job);
void run_layer_norm(const Context& context, Device device, const detail::LayerNormForward& job);
void run_layer_norm_grads(const Context& context, Device device, const detail::LayerNormBackward& job);

}  // namespace tapconv::cuda
