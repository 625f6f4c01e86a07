// c = a @ b for row-major fp16 matrices on Hopper. The tile and the cluster come as macros.
#include "cutlass/cutlass.h"
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/gemm/device/gemm_universal_adapter.h"
#include "cutlass/gemm/kernel/gemm_universal.hpp"

using cute::_1;
using cute::Int;
using Half = cutlass::half_t;
using Rows = cutlass::layout::RowMajor;
using Hopper = cutlass::arch::Sm90;
using TensorCores = cutlass::arch::OpClassTensorOp;
using Tile = cute::Shape<Int<TILE_M>, Int<TILE_N>, Int<TILE_K>>;
using Cluster = cute::Shape<Int<CLUSTER_M>, _1, _1>;
constexpr int kAlignment = 8;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    Hopper, TensorCores, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float, void, Rows,
    kAlignment, Half, Rows, kAlignment, cutlass::epilogue::TmaWarpSpecializedCooperative>::CollectiveOp;
using Stages = cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(Epilogue::SharedStorage))>;
using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    Hopper, TensorCores, Half, Rows, kAlignment, Half, Rows, kAlignment, float, Tile, Cluster, Stages,
    cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;
using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

// Returns null, or what went wrong.
extern "C" __attribute__((visibility("default"))) const char* matmul(
    const Half* a, const Half* b, Half* c, int m, int n, int k, int multiprocessors, cudaStream_t stream) {
  Kernel::StrideA a_strides{k, _1{}, 0};
  Kernel::StrideB b_strides{_1{}, n, 0};
  Kernel::StrideD c_strides{n, _1{}, 0};
  Gemm::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGemm, {m, n, k, 1}, {a, a_strides, b, b_strides},
      {{}, nullptr, c_strides, c, c_strides}};
  arguments.hw_info.sm_count = multiprocessors;
  cutlass::Status status = Gemm::can_implement(arguments);
  if (status == cutlass::Status::kSuccess) status = Gemm()(arguments, nullptr, stream);
  return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
}
