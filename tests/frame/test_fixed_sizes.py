"""Decoders on backends and in formats that take only fixed sizes."""

import numpy as np
import pytest
import torch

import bringup
from bringup.backends.ort import compile_ort
from tests.comparison.test_steps import PROMPT
from tests.support import lanes
from tests.support.models import text_model

pytestmark = pytest.mark.toolchain

MASKED = text_model("""
g (int64[b,n] input_ids, int64[b,total] attention_mask, int64[b,n] position_ids,
   float[b,past,2] "past_key_values.0.key")
  => (float[b,n,3] logits, float[b,total,2] "present.0.key")
  <float[3,2] table = {1, 0.5, -1, 2, 0.25, -1.5}, float[2,3] head = {-1, 2, 0.5, 1, -1, 0.25},
   int64[1] one = {1}, int64[1] two = {2}, float far = {-1000}> {
    words = Gather(table, input_ids)
    place = Cast<to = 1>(position_ids)  column = Unsqueeze(place, two)
    wave = Sin(column)  q = Add(words, wave)
    "present.0.key" = Concat<axis = 1>("past_key_values.0.key", q)
    keys = Transpose<perm = [0, 2, 1]>("present.0.key")  scores = MatMul(q, keys)
    mask = Cast<to = 9>(attention_mask)  row = Unsqueeze(mask, one)  masked = Where(row, scores, far)
    [attend] weights = Softmax(masked)
    mixed = MatMul(weights, "present.0.key")  logits = MatMul(mixed, head)
}""")


class FixedSizes(bringup.Backend):
    """Keeps the sizes and the logits of each run in a file."""

    name = "fixed"
    open_shapes = "none"

    def compile(self, path):
        run = compile_ort(path, "ORT_DISABLE_ALL")

        def logged(feeds):
            outputs = run(feeds)
            with open(self.options["log"], "a") as log:
                print(feeds["attention_mask"].shape[1], *outputs[0].ravel(), file=log)
            return outputs

        return logged

    def passes_through(self, key):
        return True


def test_a_padded_cache_has_one_size_and_gives_the_growing_ones_logits(tmp_path):
    result = bringup.check(MASKED, FixedSizes({"log": str(tmp_path / "log")}), inputs=PROMPT, steps=7)
    assert (result.verdict, [sample.step for sample in result.samples]) == ("pass", list(range(1, 7)))
    assert "did not run on the backend" in " ".join(result.notes)
    runs = np.loadtxt(tmp_path / "log")
    assert set(runs[:, 0]) == {9}
    grown = bringup.run(MASKED, inputs=PROMPT, steps=7).outputs["logits"]
    np.testing.assert_allclose(runs[-1, 1:], grown.ravel(), 1e-5)


@pytest.fixture(scope="module")
def decoder():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=19, n_embd=8, n_layer=1, n_head=2, initializer_range=1.0)
    return GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2, 3]])


def test_a_pytorch_decoder_keeps_its_cache_on(decoder):
    result = bringup.check(decoder, "fx:aot_eager")
    assert result.verdict == "pass"
    assert any("present" in one.output for one in result.samples[0].outputs)


def test_a_pytorch_decoder_gives_the_tokens_that_generate_does(decoder):
    module, ids = decoder
    expected = module.generate(ids, max_new_tokens=8, do_sample=False, eos_token_id=None, pad_token_id=0)
    tokens = bringup.run(decoder, "fx:eager", steps=8).outputs["tokens"]
    assert tokens.tolist() == expected[:, 3:].tolist() and len(set(tokens[0])) > 1


def test_a_fault_in_a_pytorch_decoders_steps_has_its_line(decoder, tmp_path):
    (fault,) = bringup.diagnose(decoder, lanes.softmax_past_20, tmp_path, steps=20).faults
    assert (fault.ops, fault.step) == (("Softmax",), 1) and "transformers" in fault.source
