"""The names of the graph passes, for the zoo to check without importing ONNX."""

PASS_NAMES = (
    "upgrade_opset",
    "fold_weight_transposes",
    "fold_constants",
    "simplify",
    "fold_batch_norm",
    "merge_duplicates",
)
