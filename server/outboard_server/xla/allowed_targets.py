"""The custom call targets that a program may name: those that JAX emits, by platform."""

from __future__ import annotations

import functools
import re

from outboard_server.xla import cpu_kernels

INSPECT_SHARDING = "InspectSharding"
CUSTOM_PARTITIONING = "CustomSPMDPartitioning"

# They carry code that XLA does not check, so they need a permission.
KERNELS = frozenset(
    {
        *("tpu_custom_call", "mosaic_gpu", "mosaic_gpu_v2", "__gpu$xla.gpu.triton"),
        *("triton_kernel_call", "triton_kernel_call_ffi", "__gpu$xla.gpu.ptx"),
        "thunky.inline_module",
    }
)

# XLA's passes rewrite these, or the partitioner does.
_ANNOTATIONS = f"""
    Sharding SPMDFullToShardShape SPMDShardToFullShape {INSPECT_SHARDING} {CUSTOM_PARTITIONING}
    xla.sdy.FuncResultSharding xla.sdy.GlobalToLocalShape xla.sdy.LocalToGlobalShape
    xla.sdy.PropagationBarrier xla.sdy.ShardingGroup xla.sdy.ManualComputation
    annotate_device_placement MoveToHost MoveToDevice LayoutConstraint
    AllocateBuffer CreateBuffer Pin Unpin control_dep dce_sink fused
    compute-on-start compute-on-done
    xla.async_dynamic_update_slice_start xla.async_dynamic_update_slice_done
    all-gather-start all-gather-done all-reduce-start all-reduce-done
    all-to-all-start all-to-all-done reduce-scatter-start reduce-scatter-done
    collective-permute-start collective-permute-done ragged_all_to_all
    ApproxTopK TopK Eigh Qr ProductOfElementaryHouseholderReflectors LuDecomposition
    mhlo.topk mhlo.erf mhlo.tan mhlo.acos mhlo.acosh mhlo.asin mhlo.asinh mhlo.atanh mhlo.cosh
    mhlo.sinh shape_assertion stablehlo.dynamic_approx_top_k stablehlo.dynamic_reduce_window
    stablehlo.dynamic_rng_bit_generator stablehlo.dynamic_top_k
"""

# The GPU's sparse kernels follow their indices unchecked. They and its RNN kernels also write only
# parts of their results, which the program cannot tell from the rest.
_UNCHECKED = re.compile(r"(cu|hip)(sparse_(coo|csr)_|solver_csr|dnn_rnn)")

_CPU = "xla_ffi_python_cpu_callback xla_ffi_partitioned_python_cpu_callback"

_GPU = "xla_ffi_python_gpu_callback xla_ffi_partitioned_python_gpu_callback __op$block_scaled_dot"

# Each follows `cu` or `hip`.
_GPU_LIBRARIES = """
    _threefry2x32_ffi _lu_pivots_to_permutation _cholesky_update_ffi _tridiagonal_solve_perturbed
    _digamma_ffi _lgamma_ffi hybrid_eig_real hybrid_eig_comp hybrid_geqp3
    solver_csrlsvqr_ffi solver_geev_ffi solver_geqrf_ffi solver_gesdd_ffi solver_gesvd_ffi
    solver_gesvdj_ffi solver_gesvdp_ffi solver_getrf_ffi solver_orgqr_ffi solver_ormqr_ffi
    solver_potrf_ffi solver_syevd_ffi solver_syrk_ffi solver_sytrd_ffi sparse_gtsv2_ffi
    dnn_rnn_ffi dnn_rnn_bwd_ffi dnn_rnn_ffi_v2 dnn_rnn_bwd_ffi_v2
""" + " ".join(
    f"sparse_{format}_{operation}_ffi{version}"
    for format in ("coo", "csr")
    for operation in ("fromdense", "todense", "matvec", "matmat")
    for version in ("", "_v2")
)

_CUDNN = "__cudnn$fusion __cudnn$fmhaSoftmaxF8 __cudnn$fmhaSoftmaxBackwardF8 " + " ".join(
    f"__cudnn$fmha{bias}Softmax{dropout}{backward}"
    for bias in ("", "ScaleBias")
    for dropout in ("", "Dropout")
    for backward in ("", "Backward")
)


# JAX registers these targets' handlers only on import, which the client did in its own process.
_MODULES = {
    ("mosaic_gpu",): "jax.experimental.mosaic.gpu",
    (cpu_kernels.SPARSE_PRODUCT, "cusparse_c", "hipsparse_c"): f"{__package__}.sparse_handlers",
}


def needs_kernels(target: str) -> bool:
    return target in KERNELS or bool(_UNCHECKED.match(target))


def modules_for(target: str) -> set[str]:
    return {module for starts, module in _MODULES.items() if target.startswith(starts)}


@functools.cache
def for_platform(platform: str) -> frozenset[str]:
    own = {
        "cpu": [*_CPU.split(), *cpu_kernels.SIGNATURES],
        "cuda": [*_GPU.split(), *_CUDNN.split(), *("cu" + end for end in _GPU_LIBRARIES.split())],
        "rocm": [*_GPU.split(), *("hip" + end for end in _GPU_LIBRARIES.split())],
    }
    return KERNELS.union(_ANNOTATIONS.split(), own.get(platform, ()))
