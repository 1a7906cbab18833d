import os

import numpy as np
import pytest

import eaic_jax as eaic

TEXT = "The ferry left at dawn, and by noon the harbour was out of sight.\nNobody on deck said a word — déjà vu.\n"


@pytest.mark.skipif(not os.environ.get("EAIC_TEST_DOWNLOADS"), reason="set EAIC_TEST_DOWNLOADS=1 to download 350 MB")
def test_the_example_agrees_with_transformers(tmp_path):
    import torch
    import transformers

    from examples import distilgpt2

    (tmp_path / "text").write_text(TEXT, "utf-8-sig")
    sweep = eaic.sweep(distilgpt2.load_model(), distilgpt2.load_text(tmp_path / "text", 16), r=[0.1])
    net = transformers.GPT2LMHeadModel.from_pretrained(distilgpt2.REPO).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(distilgpt2.REPO)(TEXT, return_tensors="pt").input_ids

    @torch.no_grad()
    def log_likelihood():
        windows = [tokens[:, start : start + 17] for start in range(0, tokens.shape[1] - 1, 16)]
        return -sum(net(each, labels=each).loss.item() * (each.shape[1] - 1) for each in windows)

    assert (sweep.n, sweep.k) == (tokens.shape[1] - 1, net.num_parameters())
    assert sweep.log_likelihood == pytest.approx(log_likelihood(), rel=1e-5)
    for weights in net.parameters():
        weights.data[weights.data.double().abs() <= sweep.h[0]] = 0
    assert sweep.k_eff[0] == sum(int(weights.count_nonzero()) for weights in net.parameters())
    assert sweep.perplexity[0] == pytest.approx(np.exp(-log_likelihood() / sweep.n), rel=1e-4)
