// Kernels. Every CPU kernel is registered again for the device, so that in-place operators stay in place and dropout
// draws from the device's generator. Paddle's own fallback to the CPU does neither. This works because a CPU kernel asks
// nothing of its context but memory, a generator and an empty Eigen device.
#pragma once

#include <map>

#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/common/bfloat16.h"
#include "paddle/phi/common/float16.h"
#include "paddle/phi/common/scalar.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/phi/core/kernel_factory.h"

// Gradients accumulate through `add`, which the CPU has no half-precision kernel for. Equal shapes only.
template <class T>
void Add(const phi::DeviceContext& context, const phi::DenseTensor& x, const phi::DenseTensor& y, phi::DenseTensor* out) {
  if (x.numel() != y.numel()) fprintf(stderr, "test device: cannot broadcast in half precision\n"), abort();
  auto *left = static_cast<const T*>(x.data()), *right = static_cast<const T*>(y.data());
  auto* sum = static_cast<T*>(context.Alloc(out, x.dtype()));
  for (int64_t i = 0; i < x.numel(); ++i) sum[i] = static_cast<T>(float(left[i]) + float(right[i]));
}

template <class T>
void RegisterAdd(phi::Backend own, phi::DataType type) {
  auto& kernels = phi::KernelFactory::Instance().kernels()["add"];
  phi::Kernel kernel([](phi::KernelContext*) { abort(); }, reinterpret_cast<void*>(&Add<T>));
  *kernel.mutable_args_def() = kernels.at({own, phi::DataLayout::ALL_LAYOUT, phi::DataType::FLOAT32}).args_def();
  for (auto& in : kernel.mutable_args_def()->input_defs()) in.dtype = type;
  for (auto& out : kernel.mutable_args_def()->output_defs()) out.dtype = type;
  kernels[{own, phi::DataLayout::ALL_LAYOUT, type}] = kernel;
}

// A lent kernel runs at once. This is the one that Paddle launches on a communicator's stream, after an all-gather.
using Split = void (*)(const phi::CustomContext&, const phi::DenseTensor&, int, const phi::Scalar&,
                       std::vector<phi::DenseTensor*>);
std::map<phi::DataType, Split> lent_splits;
void SplitInTurn(const phi::CustomContext& context, const phi::DenseTensor& x, int parts, const phi::Scalar& axis,
                 std::vector<phi::DenseTensor*> out) {
  context.Wait();
  lent_splits.at(x.dtype())(context, x, parts, axis, out);
}

void OrderSplits(phi::Backend own) {
  for (auto& [key, kernel] : phi::KernelFactory::Instance().kernels()["split_with_num"]) {
    if (key.backend() != own) continue;
    lent_splits[key.dtype()] = kernel.GetVariadicKernelFn<Split>();
    phi::Kernel ordered([](phi::KernelContext*) { abort(); }, reinterpret_cast<void*>(&SplitInTurn));
    *ordered.mutable_args_def() = kernel.args_def();
    kernel = ordered;
  }
}

void LendCpuKernels(const char* device_type) {
  auto own = phi::TransToPhiBackend(phi::Place(phi::AllocationType::CUSTOM, 0, device_type));
  for (auto& [name, kernels] : phi::KernelFactory::Instance().kernels()) {
    for (auto [key, kernel] : phi::KernelKeyMap(kernels)) {
      if (key.backend() != phi::Backend::CPU || !kernel.GetVariadicKernelFn<void*>()) continue;
      for (auto& in : kernel.mutable_args_def()->input_defs())
        if (in.backend == phi::Backend::CPU) in.backend = own;
      for (auto& out : kernel.mutable_args_def()->output_defs())
        if (out.backend == phi::Backend::CPU) out.backend = own;
      kernels[phi::KernelKey(own, key.layout(), key.dtype())] = kernel;
    }
  }
  OrderSplits(own);
  RegisterAdd<phi::dtype::bfloat16>(own, phi::DataType::BFLOAT16);
  RegisterAdd<phi::dtype::float16>(own, phi::DataType::FLOAT16);
}
