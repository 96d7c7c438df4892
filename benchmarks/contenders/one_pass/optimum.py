"""optimum's export after ONNX Runtime's transformer optimizer, at the highest level that approximates nothing."""

from pathlib import Path

from benchmarks.contenders.one_pass import VIT, Run, load_onnx_file


def convert(model: str, folder: Path, variant: str) -> None:
    import optimum.onnxruntime as library

    model_class = library.ORTModelForImageClassification if model == VIT else library.ORTModelForFeatureExtraction
    exported = model_class.from_pretrained(model, export=True)
    library.ORTOptimizer.from_pretrained(exported).optimize(library.AutoOptimizationConfig.O2(), folder)


def load(model: str, folder: Path, variant: str) -> Run:
    return load_onnx_file(folder / "model_optimized.onnx")
