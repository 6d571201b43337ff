"""`compare`'s default criterion on real quantised classifiers, detectors and embedders, good and bad.

Each model runs on plain ONNX Runtime, and is also scored by its own task, without bringup.
"""

import pickle
import re
import tempfile

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

from benchmarks import embedding_metric
from benchmarks import precision_models as models
from benchmarks.measure import header, row
from bringup.precision.criterion import QUANTISED
from bringup.values.metrics import pooled

SENTIMENT, DETECTOR = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "facebook/detr-resnet-50"
PIXELS = 224
LEAST_SCORE = 0.5  # Of a detection.


def _export(module, feeds, outputs, target):
    import torch

    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.module = module

        def forward(self, *inputs):
            result = self.module(*inputs)
            return tuple(result[name] for name in outputs)

    axes = {name: {0: "batch", 1: "tokens"} for name, array in feeds.items() if array.ndim == 2}
    torch.onnx.export(
        Plain().eval(), tuple(map(torch.from_numpy, feeds.values())), target, dynamo=False,
        input_names=list(feeds), output_names=outputs, dynamic_axes=axes, opset_version=17,
    )  # fmt: skip


def _detector():
    """The checkpoint is for timm's ResNet, which needs torchvision. Transformers' own has other names."""
    import transformers
    from safetensors.torch import load_file, save_file

    names = {
        r"model\.conv1": "model.embedder.embedder.convolution",
        r"model\.bn1": "model.embedder.embedder.normalization",
        r"layer(\d)\.(\d)": lambda found: f"encoder.stages.{int(found[1]) - 1}.layers.{found[2]}",
        r"\.conv(\d)": lambda found: f".layer.{int(found[1]) - 1}.convolution",
        r"\.bn(\d)": lambda found: f".layer.{int(found[1]) - 1}.normalization",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
    }
    weights = load_file(hf_hub_download(DETECTOR, "model.safetensors"))
    for old, new in names.items():
        weights = {re.sub(old, new, name): tensor for name, tensor in weights.items()}
    backbone = transformers.ResNetConfig(out_features=[f"stage{at}" for at in range(1, 5)])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    with tempfile.TemporaryDirectory() as folder:
        save_file(weights, f"{folder}/model.safetensors")
        return transformers.DetrForObjectDetection.from_pretrained(
            folder, config=config, attn_implementation="eager"
        )


def original(name):
    import transformers

    target = models.FOLDER / f"{name}.onnx"
    if name == "sentiment" and not target.exists():
        module = transformers.AutoModelForSequenceClassification.from_pretrained(
            SENTIMENT, attn_implementation="eager"
        )
        _export(module, models.encode(models.SEEN[:2], models.MINILM, types=False), ["logits"], target)
    if name == "detector" and not target.exists():
        _export(_detector(), samples(name, 0)[0], ["logits", "pred_boxes"], target)
    return models.path(target.name)


def samples(name, seed):
    """Seed 0 gives those to calibrate on, and seed 1 those to judge on."""
    if name in ("resnet", "detector"):
        return list(models.crops(models.PHOTOS, 20 if seed else 4, seed))
    sentences = [*models.UNSEEN, *models.SEEN[:4]] if seed else models.SEEN[4:]
    return [models.encode([one], types=name == "minilm") for one in sentences]


def quantised(name, recipe):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    source = original(name)
    target = models.FOLDER / f"{name}-{recipe.replace(' ', '-')}-u8.onnx"
    if target.exists():
        return target
    unsigned = {"weight_type": QuantType.QUInt8}
    products = {"op_types_to_quantize": ["MatMul"]}
    if recipe == "dynamic":
        quantize_dynamic(source, target, per_channel=True, **unsigned, **products)
        return target
    options = {
        "static": unsigned,
        "per channel": {"per_channel": True, "reduce_range": True},
        "4-bit weights": {"weight_type": QuantType.QInt4},
    }[recipe]
    models.quantise(source.name, samples(name, 0), target, **options)
    return target


def outputs(name, recipe):
    kept = models.FOLDER / f"{name}-{recipe}.pickle"
    if not kept.exists():
        session = onnxruntime.InferenceSession(quantised(name, recipe) if recipe else original(name))
        names = [one.name for one in session.get_outputs()]
        results = [dict(zip(names, session.run(None, feeds), strict=True)) for feeds in samples(name, 1)]
        kept.write_bytes(pickle.dumps(results))
    return pickle.loads(kept.read_bytes())


def softmax(logits):
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def logits_of(outputs):
    return next(iter(outputs.values()))


def same_class(expected, actual, _):
    return float(logits_of(expected).argmax() == logits_of(actual).argmax())


def same_objects(expected, actual, _):
    """The F1 of the classes that are found, each as often as it is."""
    scores = (softmax(one["logits"][0])[:, :-1] for one in (expected, actual))
    wanted, found = ((one > LEAST_SCORE).sum(0) for one in scores)
    total = wanted.sum() + found.sum()
    return 2 * np.minimum(wanted, found).sum() / total if total else np.nan


def in_one_tensor(outputs):
    """As YOLO lays it out: boxes in pixels, and then the scores."""
    scores = softmax(outputs["logits"])[..., :-1]
    return {"y": np.concatenate([PIXELS * outputs["pred_boxes"], scores], -1)}


FORMS = {
    "as it is": lambda outputs: outputs,
    "probabilities": lambda outputs: {"y": softmax(logits_of(outputs))},
    "with labels": lambda outputs: {**outputs, "label": logits_of(outputs).argmax(-1)},
    "in one tensor": in_one_tensor,
}
CLASSIFIER = ["as it is", "probabilities", "with labels"]
SUBJECTS = {
    "resnet": (same_class, CLASSIFIER, ["static", "per channel", "4-bit weights"]),
    "sentiment": (same_class, CLASSIFIER, ["dynamic", "static"]),
    "minilm": (embedding_metric.pooled_cosine, ["as it is"], ["dynamic", "static"]),
    "detector": (same_objects, ["as it is", "in one tensor"], ["dynamic", "static"]),
}


def on_one(change):
    return lambda results: [
        {name: change(array) for name, array in one.items()} if at == 7 else one
        for at, one in enumerate(results)
    ]


def constant(results):
    return [
        {name: np.resize(results[0][name], array.shape) for name, array in one.items()} for one in results
    ]


def first_always_wins(results):
    def spoiled(array):
        made = array.copy()
        made[..., 0] = array.max(-1) + 0.1 * array.std()
        return made

    return [
        {name: spoiled(array) if array.dtype.kind == "f" else 0 * array for name, array in one.items()}
        for one in results
    ]


RUINS = {
    "zeros in one sample": on_one(np.zeros_like),
    "one sample negated": on_one(np.negative),
    "a constant": constant,
    "always class 0": first_always_wins,
}


def judge(expected, actual, feeds):
    readings = list(map(QUANTISED.read, expected, actual, feeds))
    shortfall = QUANTISED.shortfall(readings)
    return pooled(readings), f"fail: {shortfall.message}" if shortfall else "pass"


def main():
    header("Model", "Recipe", "Its own task", "Outputs", "SQNR", "Verdict")
    for name, (task, forms, recipes) in SUBJECTS.items():
        feeds = samples(name, 1)
        truth = outputs(name, "")
        for form in forms:
            expected = list(map(FORMS[form], truth))
            for recipe in recipes:
                results = outputs(name, recipe)
                score = np.nanmean(list(map(task, truth, results, feeds)))
                row(name, recipe, f"{score:.3f}", form, *judge(expected, map(FORMS[form], results), feeds))
            for ruin, spoil in RUINS.items():
                row(name, ruin, "", form, *judge(expected, spoil(expected), feeds))


if __name__ == "__main__":
    main()
