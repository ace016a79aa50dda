"""The export formats, listed where they can be checked without torch."""

# Each format, with the packages that writing and reloading it needs beside its framework.
EXPORT_FORMATS = {
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "onnx-int8": ("onnx", "onnxscript", "onnxruntime"),
    "transformers": (),
    "pt2": (),
    "safetensors": (),
    "keras": (),
    "savedmodel": (),
    "native": (),
}
INPUT_DTYPES = ("float32", "float64", "float16", "int64", "int32", "uint8")
LOSSY_FORMATS = frozenset({"onnx-int8"})
