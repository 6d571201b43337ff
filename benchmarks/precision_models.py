"""Real models in int8 and float16, made by ONNX Runtime's tools with their defaults.

They are kept in `.cache/`.
"""

import functools
import shutil

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

from tests.support.command import ROOT
from tests.support.real_models import exported

FOLDER = ROOT / ".cache" / "precision"
MINILM, T5 = "Xenova/all-MiniLM-L6-v2", "google/flan-t5-small"
SEEN = """The cat sat on the warm windowsill all afternoon.
Interest rates rose for the third time this year.
How do I reset the password on my router?
The train to Edinburgh leaves from platform nine at noon.
Photosynthesis turns sunlight, water and carbon dioxide into sugar.
She scored twice in the last ten minutes of the final.
Please send me the invoice before Friday.
A heavy storm knocked out power across the northern coast.
The compiler rejects this loop because the index may overflow.
I would like a table for two near the window.
Vaccines train the immune system to recognise a virus.
He has played the cello since he was six years old.
The museum is closed on Mondays and public holidays.
Add the flour slowly and stir until the sauce thickens.
Our flight was delayed, so we missed the connection in Paris.
What is the capital of Australia?""".splitlines()
UNSEEN = """Bees find flowers by their colour and their scent.
The committee postponed its vote until next spring.
Can you recommend a good book on statistics?
My laptop will not charge.
The river froze over in January, and children skated on it for weeks afterwards.
Prices include tax.
Where did you leave the keys?
An eclipse was visible across most of southern Europe.
They renovated the old mill into flats.
Turn left at the second set of traffic lights.
The patient recovered quickly after the operation.
Stocks fell sharply on Tuesday.
Learning a language takes patience.
The bread needs another ten minutes.
He denied having seen the letter.
Our server crashed twice last night.""".splitlines()
PROMPTS = [
    "translate English to German: The house is wonderful and the garden is large.",
    "summarize: It rained.",
]
PHOTOS = ["astronaut", "chelsea", "coffee", "rocket"]  # scikit-image's, in the public domain.
UNSEEN_PHOTOS = ["hubble_deep_field", "immunohistochemistry", "retina"]


def encode(sentences, repository=MINILM, *, types=True):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask"}
    fields |= {"token_type_ids": "type_ids"} if types and repository == MINILM else {}
    return {name: np.int64([getattr(row, field) for row in rows]) for name, field in fields.items()}


def crops(photos, count, seed):
    from skimage import data

    random = np.random.default_rng(seed)
    for at in range(count):
        photo = getattr(data, photos[at % len(photos)])()
        top, left = (random.integers(size - 224) for size in photo.shape[:2])
        pixels = (photo[top : top + 224, left : left + 224] / 255 - (0.485, 0.456, 0.406)) / (
            0.229,
            0.224,
            0.225,
        )
        yield {"image": pixels.transpose(2, 0, 1)[None].astype(np.float32)}


def reader(samples):
    from onnxruntime.quantization import CalibrationDataReader

    class Reader(CalibrationDataReader):
        pending = iter(samples)

        def get_next(self):
            return next(self.pending, None)

    return Reader()


def quantise(source, samples, target, form="QDQ", **options):
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    quantize_static(
        path(source), target, reader(samples), QuantFormat[form], activation_type=QuantType.QUInt8, **options
    )


def _halve(source, target):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(path(source)), keep_io_types=True), target)


def _approximate_gelu(target):
    from onnxruntime.transformers import fusion_options, optimizer

    options = fusion_options.FusionOptions("bert")
    options.enable_gelu_approximation = True
    optimizer.optimize_model(str(path("minilm.onnx")), "bert", 12, 384, options).save_model_to_file(
        str(target)
    )


def _export_t5(target):
    import torch
    from transformers import T5EncoderModel

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.m = T5EncoderModel.from_pretrained(T5, attn_implementation="eager")

        def forward(self, input_ids, attention_mask):
            return self.m(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    feeds = encode(PROMPTS, T5)
    axes = {name: {0: "batch", 1: "seq"} for name in (*feeds, "hidden")}
    torch.onnx.export(
        Encoder().eval(), tuple(map(torch.from_numpy, feeds.values())), target, dynamo=False,
        input_names=list(feeds), output_names=["hidden"], dynamic_axes=axes, opset_version=17,
    )  # fmt: skip


def _save_images(target):
    target.mkdir()
    for at, sample in enumerate(crops(PHOTOS, 16, seed=1)):
        np.savez(target / f"{at}.npz", **sample)


_MAKERS = {
    "minilm.onnx": lambda to: shutil.copy(hf_hub_download(MINILM, "onnx/model.onnx"), to),
    "minilm-dynamic.onnx": lambda to: shutil.copy(hf_hub_download(MINILM, "onnx/model_quantized.onnx"), to),
    "minilm-qdq.onnx": lambda to: quantise("minilm.onnx", [encode(SEEN[:8]), encode(SEEN[8:])], to),
    "minilm-16.onnx": functools.partial(_halve, "minilm.onnx"),
    "minilm-gelu.onnx": _approximate_gelu,
    "sentences.npz": lambda to: np.savez(to, **encode(SEEN)),
    "t5.onnx": _export_t5,
    "t5-16.onnx": functools.partial(_halve, "t5.onnx"),
    "prompts.npz": lambda to: np.savez(to, **encode(PROMPTS, T5)),
    "resnet.onnx": lambda to: shutil.copy(exported("resnet18"), to),
    "resnet-qdq.onnx": lambda to: quantise("resnet.onnx", crops(PHOTOS, 16, seed=0), to),
    "resnet-operators.onnx": lambda to: quantise("resnet.onnx", crops(PHOTOS, 16, seed=0), to, "QOperator"),
    "resnet-7-bit.onnx": lambda to: quantise("resnet.onnx", crops(PHOTOS, 16, seed=0), to, reduce_range=True),
    "resnet-16.onnx": functools.partial(_halve, "resnet.onnx"),
    "images": _save_images,
}


def path(name):
    if not (FOLDER / name).exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        _MAKERS[name](FOLDER / name)
    return FOLDER / name
