"""The compile options that a client may set.

They choose among optimizations. Left out are those that name files, dump, log, abort on purpose,
set time-outs, skip passes that correctness needs, leave memory unwritten, or change what the whole
process shares.
"""

from __future__ import annotations

# Fields of xla.DebugOptions and their numbers, by prefix, across jaxlib 0.10 to 0.12.
_FIELDS = {
    "xla_": """
        allow_excess_precision=122 allow_h2h_copy_when_automatic_host_compute_offload_disabled=439
        autotune_rtol=574 autotuner_preferred_backend=547 backend_optimization_level=31
        config_assigner_backends=573 deduplicate_backend_configs_min_size=542 detailed_logging=252
        detect_unstable_reductions=403 detect_unstable_reductions_post_optimizations=432
        disable_automatic_host_compute_offload=408 disable_hlo_passes=30 embed_ir_in_executable=33
        enable_enzyme_comms_opt=429 enable_fast_math=335 hlo_evaluator_use_fast_path=106
        keep_shardings_after_spmd=419 llvm_disable_expensive_passes=73
        llvm_enable_alias_scope_metadata=70 llvm_enable_invariant_load_metadata=72
        llvm_enable_noalias_metadata=71 llvm_force_inline_before_split=300
        multiheap_size_constraint_per_heap=142 partitioning_algorithm=187
        recognize_reduction_optimization_level=463 reduce_window_rewrite_base_length=293
        sdy_export_all_reduce_scatter=512 spmd_enable_dynamic_slice_collective_broadcast=520
        step_marker_location=108 syntax_sugar_async_ops=315 tpu_detect_inf=136 tpu_detect_nan=135
        while_loop_all_reduce_dus_code_motion_max_size_bytes=528
    """,
    "xla_cpu_": """
        all_gather_combine_threshold_bytes=598 copy_insertion_use_region_analysis=337
        enable_concurrency_optimized_scheduler=307 enable_fast_math=99 enable_fast_min_max=140
        enable_platform_dependent_math=425 experimental_enable_tiling_propagation=489
        experimental_onednn_custom_call=412 experimental_onednn_fusion_type=399
        experimental_xnn_fusion_type=400 experimental_xnn_graph_fusion_mode=365
        experimental_ynn_fusion_type=422 fast_math_honor_division=126 fast_math_honor_functions=129
        fast_math_honor_infs=121 fast_math_honor_nans=120 ftz=493 max_isa=333 multi_thread_eigen=60
        opt_preset=467 parallel_codegen_split_count=323 prefer_vector_width=308 scheduler_type=448
        strict_dot_conv_math=175 use_acl=174 use_fusion_emitters=376 use_new_xtile_lowering=529
        use_onednn=97 use_xnnpack=359
    """,
    "xla_gpu_": """
        all_gather_combine_threshold_bytes=212 all_gather_mode=485
        all_reduce_blueconnect_num_devices_per_host=159 all_reduce_combine_threshold_bytes=157
        all_reduce_splitter_ignore_profitability_check=533
        allow_ragged_all_to_all_nccl_send_recv_fallback=532 async_copy_min_bytes=522 async_dot=321
        auto_spmd_partitioning_memory_budget_gb=224 auto_spmd_partitioning_memory_budget_ratio=225
        autotune_flush_l2_cache=570 autotune_gemm_rtol=316 autotune_level=123
        autotune_max_solutions=288 autotune_num_timed_runs=571 blas_max_algorithms=523
        collective_combine_threshold_count=461 collective_inflation_factor=205
        collective_permute_combine_threshold_bytes=378 collective_permute_connected_components=471
        collective_permute_decomposer_threshold=237 collective_permute_mode=473
        command_buffer_keep_collectives_out_of_outputs=572 command_buffer_scheduling_mode=404
        command_buffer_unroll_loops=411 command_buffer_update_mode=469
        copy_insertion_use_region_analysis=236 cublas_fallback=247 cudnn_gemm_fusion_level=285
        cudnn_gemm_max_plans=318 cudnn_non_gemm_fusion_level=510
        default_to_alg_dot_bf16_bf16_f32=441 deterministic_ops=148 disable_async_collectives=289
        disable_gpuasm_optimizations=103 dot_merger_threshold_mb=331
        exclude_nondeterministic_ops=297 executable_embed_debug_info=437
        exhaustive_tiling_search=219 fail_ptx_compilation_on_register_spilling=353
        filter_kernels_spilling_registers_on_autotuning=250 force_compilation_parallelism=147
        force_conv_nchw=125 force_conv_nhwc=146 ftz=62 fused_attention_use_cudnn_rng=235
        fusion_autotune_top_k_configs=476 gemm_rewrite_size_threshold=283 generate_debug_info=348
        generate_line_info=349 graph_enable_concurrent_region=215 graph_max_graph_size=600
        graph_min_graph_size=208 memory_limit_slop_factor=260 multi_streamed_windowed_einsum=280
        native_emitter_tune_unroll_factor_for_loops=478
        operand_bytes_threshold_for_windowed_einsum=339 pgle_accuracy_checker=341
        pipeline_all_gather=517 pipeline_all_reduce=518 pipeline_reduce_scatter=519
        ragged_all_to_all_mode=482 reduce_scatter_combine_threshold_bytes=213
        require_exact_blas_lt_algorithm=563 shard_autotuning=304
        threshold_for_windowed_einsum_mib=265 triton_gemm_any=190 use_memcpy_local_p2p=287
        use_runtime_fusion=181
    """,
    "xla_gpu_unsupported_": """
        enable_all_reduce_decomposer=384 enable_ragged_all_to_all_decomposer=350
        enable_ragged_all_to_all_multi_host_decomposer=415 enable_triton_gemm=322
        enable_triton_multi_output_fusion=382 explicit_bf16_default=589
        use_all_reduce_one_shot_kernel=387 use_ragged_all_to_all_one_shot_kernel=375
    """,
    "xla_gpu_enable_": """
        all_gather_combine_by_dim=254 analytical_latency_estimator=255
        analytical_sol_latency_estimator=356 approx_costly_collectives=305
        collectives_command_buffer_filter=497 command_buffer=258 cub_radix_sort=259 cublaslt=166
        cudnn_int8x32_convolution_reordering=189 cudnn_layer_norm=262 dynamic_slice_fusion=105
        fast_min_max=100 highest_priority_async_stream=216 host_memory_offloading=296
        latency_hiding_scheduler=186 llvm_module_compilation_parallelism=268 miopen_fused_convs=599
        nccl_comm_splitting=272 nontemporal_hints=591 pdl=460 pdl_launch=504
        pipelined_all_gather=227 pipelined_all_reduce=217 pipelined_collectives=239
        pipelined_host_offloading=440 pipelined_p2p=246 pipelined_reduce_scatter=231
        reassociation_for_converted_ar=209 reduce_scatter_combine_by_dim=257
        scatter_determinism_expander=345 shared_constants=165 triton_gemm=188
        while_loop_double_buffering=248 while_loop_reduce_scatter_code_motion=203
        while_loop_unrolling=294
    """,
    "xla_gpu_experimental_": """
        all_fusions_with_triton=444 autotune_backends=442 autotune_post_fusion=481
        collective_cse_distance_threshold=374 collective_peer_op_rewrites=596
        collective_start_as_early_as_possible=488 cost_model_gemm_tiling_default=531
        deterministic_ops_triton=556 disable_binary_libraries=329 dot_reduce_scatter_rewrite=597
        emit_collective_reduce=550 enable_alltoall_windowed_einsum=360
        enable_collective_multi_streaming=470 enable_conv_fusion=455
        enable_dynamic_slice_extended_offsets=555 enable_dynamic_slice_table_offsets=552
        enable_fusion_autotuner=409 enable_fusion_block_level_rewriter=334
        enable_heuristic_collective_combining=366 enable_horizontal_fusion=565
        enable_raft_for_stable_topk=546 enable_raft_u64_radix=584
        enable_reduction_dimension_tiling=558 enable_same_shape_multi_output_fusion=525
        enable_selective_memcpy_overlap=524 enable_subchannel_dequantisation_fusion=368
        enable_tensor_ir=557 enable_tiling_propagation=456
        enable_triton_heroless_priority_fusion=340 enable_triton_scan=562
        enable_triton_warp_specialization=421 explicit_launch_ordering=595 force_split_k=472
        gemm_fusion_v2=475 max_unroll_factor=459 multi_phase_fusion=567
        pack_dot_operands_along_k_dimension=362 parallel_async_compute_limit=465
        parallel_collective_overlap_limit=336 parallel_scale_up_collective_overlap_limit=538
        pipeline_parallelism_opt_level=351 ragged_all_to_all_fabric_cost_weight=569
        ragged_all_to_all_use_barrier=450 ragged_all_to_all_use_barrier_with_nccl=462
        ragged_all_to_all_use_device_kernel=521 ragged_all_to_all_zero_copy=480
        scaled_dot_with_triton=410 scheduler_memory_fencing_slack_windows=527
        scheduler_memory_fencing_threshold_bytes=526 stream_annotation=342 triton_ragged_dot=587
        use_autotune_cache_also_for_deterministic_ops=566 use_collective_kernels=516
        use_raft_select_k=413 use_ragged_dot_fusion=401 use_ragged_dot_grouped_gemm=501
        while_loop_sink_broadcast_constants=601
    """,
}

DEBUG_FIELDS = {
    prefix + name: int(number)
    for prefix, fields in _FIELDS.items()
    for name, number in (field.split("=") for field in fields.split())
}

# What carries over from a client with another jaxlib, even if it does not name them. JAX's own
# settings change some of them.
PORTABLE_FIELDS = (
    "xla_backend_optimization_level",
    "xla_cpu_max_isa",
    "xla_disable_hlo_passes",
    "xla_gpu_enable_command_buffer",
    "xla_llvm_disable_expensive_passes",
)

# libtpu publishes no list of its options, so they are allowed by family.
TPU_FAMILIES = (
    *("xla_tpu_", "xla_jf_", "xla_vf_", "xla_sc_", "xla_mosaic_", "xla_msa_", "xla_spmd_"),
    *("xla_enable_async_", "xla_max_concurrent_", "xla_latency_hiding_", "xla_should_"),
    *("xla_all_gather_", "xla_all_reduce_", "xla_reduce_scatter_", "xla_lhs_", "xla_always_"),
)

# Values of xla_disable_hlo_passes. A program is still right without any of these.
OPTIONAL_PASSES = (
    *("algsimp", "constant_folding", "cse", "rematerialization", "reshape-mover"),
    *("fusion", "priority-fusion", "multi_output_fusion", "dot-merger", "transpose-folding"),
    *("simplify-conditional", "simplify-fp-conversions", "simplify-sorts", "simplify-while-loops"),
    *("while-loop-constant-sinking", "while-loop-invariant-code-motion"),
    *("while-loop-expensive-invariant-code-motion", "collective-permute-motion"),
    *("all-gather-combiner", "all-reduce-combiner", "reduce-scatter-combiner"),
    *("cpu-parallel-task-assigner", "tree_reduction_rewriter"),
)
