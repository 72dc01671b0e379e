"""The names of the graph passes, for the zoo to check `skip_passes` without importing ONNX."""

PASS_NAMES = (
    "upgrade_opset",
    "fold_weight_transposes",
    "fold_constants",
    "simplify",
    "store_quantized_weights",
    "fold_batch_norm",
    "simplify_attention",
    "merge_duplicates",
    "restore_float_biases",
    "make_weights_symmetric",
    "make_activations_symmetric",
    "pin_kernel_shapes",
    "lower_conv1d",
    "cancel_unit_axes",
    "spread_dilated_kernels",
    "make_weights_unsigned",
    "fuse_attention",
    "fold_attention_bias",
)
