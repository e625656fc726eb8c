// The handlers that XLA calls. They check every dtype and size, which the kernels then trust.
#include "xla/ffi/api/ffi.h"

#include <algorithm>
#include <new>
#include <string_view>
#include <vector>

#include "product.h"
#include "training.h"

namespace jaxsparse {
namespace {

namespace ffi = xla::ffi;

// The operands of each weight: values, positions, offsets and scales. Unless the values are int8,
// the last is a placeholder.
constexpr size_t kOperands = 4;

Index Size(const ffi::AnyBuffer& buffer) { return Index(buffer.element_count()); }

template <typename T>
const T* At(const ffi::AnyBuffer& buffer, Index bytes) {
  return reinterpret_cast<const T*>(static_cast<const char*>(buffer.untyped_data()) + bytes);
}

// Appends a Weight for each shard of one layer. `values` is (*stack, shards, capacity), and `y` is
// (..., shards, outputs). Returns false if the arrays do not fit together.
bool AppendShards(const Input& in, Index layer, ffi::AnyBuffer values, ffi::AnyBuffer positions,
                  ffi::AnyBuffer offsets, ffi::AnyBuffer scales, ffi::AnyBuffer y,
                  std::vector<Weight>& weights) {
  Weight w = {};
  switch (values.element_type()) {
    case ffi::F32: w.dtype = Dtype::kFloat32; break;
    case ffi::BF16: w.dtype = Dtype::kBFloat16; break;
    case ffi::F16: w.dtype = Dtype::kFloat16; break;
    case ffi::S8: w.dtype = Dtype::kInt8; break;
    default: return false;
  }
  const auto shape = values.dimensions(), y_shape = y.dimensions();
  if (shape.size() < 2 || y_shape.size() < 2 || Size(values) == 0) return false;
  const Index shards = shape[shape.size() - 2];
  w.capacity = shape.back();
  w.outputs = y_shape.back();
  w.y_stride = shards * w.outputs;

  const bool bitmask = positions.element_type() == ffi::U32, scaled = w.dtype == Dtype::kInt8;
  const Index tiles = CeilDiv(w.outputs, kTileOutputs) * CeilDiv(in.inputs, kTileInputs);
  const Index position_bytes = bitmask ? tiles * kTileOutputs * 8 : w.capacity * 2;
  const Index offset_count = bitmask ? tiles : w.outputs + 1;
  const Index scale_count = bitmask ? tiles * kTileOutputs : w.capacity / kScaleRun + w.outputs;
  const Index matrices = Size(values) / w.capacity;
  if (w.capacity < kSlack || (!bitmask && positions.element_type() != ffi::U16) ||
      Index(positions.size_bytes()) != matrices * position_bytes ||
      offsets.element_type() != ffi::S32 || Size(offsets) != matrices * offset_count ||
      (scaled && (scales.element_type() != ffi::F32 || Size(scales) != matrices * scale_count)) ||
      y.element_type() != ffi::F32 || Size(y) != in.rows * w.y_stride) {
    return false;
  }

  layer = std::clamp<Index>(layer, 0, matrices / shards - 1);
  for (Index shard = 0; shard < shards; ++shard) {
    const Index matrix = layer * shards + shard;
    w.values = At<void>(values, matrix * (values.size_bytes() / matrices));
    if (bitmask) w.bits = At<std::uint64_t>(positions, matrix * position_bytes);
    if (!bitmask) w.indices = At<std::uint16_t>(positions, matrix * position_bytes);
    w.offsets = At<std::uint32_t>(offsets, matrix * offset_count * 4);
    if (scaled) w.scales = At<float>(scales, matrix * scale_count * 4);
    w.y = y.typed_data<float>() + shard * w.outputs;
    weights.push_back(w);
  }
  return true;
}

ffi::Error Product(ffi::Buffer<ffi::F32> x, ffi::BufferR0<ffi::S32> layer,
                   ffi::RemainingArgs operands, ffi::RemainingRets results) try {
  const auto misfit = [] {
    return ffi::Error::InvalidArgument("The arrays of a SparseWeight do not fit its product.");
  };
  const Index inputs = x.dimensions().size() ? x.dimensions().back() : 0;
  if (inputs == 0 || operands.size() != kOperands * results.size()) return misfit();
  const Input in = {x.typed_data(), Index(x.element_count()) / inputs, inputs};
  std::vector<Weight> weights;
  for (size_t i = 0; i < results.size(); ++i) {
    const auto operand = [&](size_t j) { return *operands.get<ffi::AnyBuffer>(kOperands * i + j); };
    if (!AppendShards(in, *layer.typed_data(), operand(0), operand(1), operand(2), operand(3),
                      **results.get<ffi::AnyBuffer>(i), weights)) {
      return misfit();
    }
  }
  Multiply(in, weights.data(), Index(weights.size()));
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "No memory for a sparse product.");
}

using Floats = ffi::Buffer<ffi::F32>;
using Integers = ffi::BufferR1<ffi::S32>;

// One of the matmuls of training.h. Of x, the values and y, `result` names the one to compute, and
// the other two are the operands, in that order.
ffi::Error TrainingMatmul(Floats first, Floats second, Integers indices, Integers offsets,
                          Integers slots, ffi::Result<Floats> third, std::string_view result,
                          Index block_inputs, Index block_outputs) try {
  const auto misfit = [] {
    return ffi::Error::InvalidArgument("The arrays of a TrainableWeight do not fit its matmul.");
  };
  const Floats& x = result == "x" ? *third : first;
  const Floats& values = result == "values" ? *third : result == "x" ? first : second;
  const Floats& y = result == "y" ? *third : second;
  if (x.dimensions().size() == 0 || y.dimensions().size() == 0) return misfit();
  const auto unsigned_data = [](const Integers& array) {
    return reinterpret_cast<const std::uint32_t*>(array.typed_data());
  };
  const Pattern p = {x.dimensions().back(),
                     y.dimensions().back(),
                     block_inputs,
                     block_outputs,
                     Index(indices.element_count()),
                     unsigned_data(indices),
                     unsigned_data(offsets),
                     unsigned_data(slots)};
  if (std::min({p.inputs, p.outputs, block_inputs, block_outputs, p.capacity}) < 1) return misfit();
  const Index rows = Index(x.element_count()) / p.inputs;
  if (p.inputs % block_inputs || p.outputs % block_outputs ||
      Index(y.element_count()) != rows * p.outputs ||
      Index(values.element_count()) != p.capacity * block_inputs * block_outputs ||
      Index(slots.element_count()) != p.capacity ||
      Index(offsets.element_count()) != p.outputs / block_outputs + 1) {
    return misfit();
  }
  if (result == "y") Forward(p, rows, x.typed_data(), values.typed_data(), y.typed_data());
  if (result == "x") Transposed(p, rows, y.typed_data(), values.typed_data(), x.typed_data());
  if (result == "values") Sampled(p, rows, x.typed_data(), y.typed_data(), values.typed_data());
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "No memory for a sparse matmul.");
}

}  // namespace
}  // namespace jaxsparse

// The version of the headers that this was built with.
JAXSPARSE_EXPORT int jaxsparse_ffi_major() { return XLA_FFI_API_MAJOR; }
JAXSPARSE_EXPORT int jaxsparse_ffi_minor() { return XLA_FFI_API_MINOR; }

JAXSPARSE_EXPORT XLA_FFI_Error* jaxsparse_product(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxsparse_product, jaxsparse::Product,
                              xla::ffi::Ffi::Bind()
                                  .Arg<xla::ffi::Buffer<xla::ffi::F32>>()
                                  .Arg<xla::ffi::BufferR0<xla::ffi::S32>>()
                                  .RemainingArgs()
                                  .RemainingRets());

JAXSPARSE_EXPORT XLA_FFI_Error* jaxsparse_training_matmul(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxsparse_training_matmul, jaxsparse::TrainingMatmul,
                              xla::ffi::Ffi::Bind()
                                  .Arg<jaxsparse::Floats>()
                                  .Arg<jaxsparse::Floats>()
                                  .Arg<jaxsparse::Integers>()
                                  .Arg<jaxsparse::Integers>()
                                  .Arg<jaxsparse::Integers>()
                                  .Ret<jaxsparse::Floats>()
                                  .Attr<std::string_view>("result")
                                  .Attr<std::int64_t>("block_inputs")
                                  .Attr<std::int64_t>("block_outputs"));
