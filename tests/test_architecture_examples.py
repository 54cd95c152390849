"""The CNN, LSTM and GPT examples reach published scores, and pretrained ones their sources."""

import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def scores(name, path):
    model, x, y, *_ = example(name)["train"](path)
    return model.evaluate(x, y)


@pytest.mark.data
def test_the_cnn_reads_mnist(data_folder):
    assert scores("cnn_mnist", data_folder / "mnist.npz")["accuracy"] >= 0.986


@pytest.mark.data
def test_the_lstm_spells_names(data_folder):
    # A loss far below any published one would mean that padding was counted, or the future seen.
    assert 1.8 < scores("lstm_names", data_folder / "names.txt")["loss"] < 2.05


@pytest.mark.data
def test_the_gpt_reaches_the_loss_that_nanogpt_publishes(data_folder):
    assert 1.6 < scores("gpt_shakespeare", data_folder / "tinyshakespeare.txt")["loss"] < 1.88


@pytest.mark.pretrained
def test_distilgpt2_gives_the_logits_and_the_text_of_transformers():
    import torch
    import transformers

    script = example("distilgpt2")
    model, tokenizer = script["load"]()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(script["REPOSITORY"]).eval()
    prompt = tokenizer.encode(
        "The lighthouse keeper counted the ships each night, and wrote their names in a ledger "
        "that nobody else had ever read. On the morning after the storm, he opened it and found"
    ).ids
    with torch.no_grad():
        logits = theirs(torch.tensor([prompt])).logits.numpy()
        text = theirs.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False)

    np.testing.assert_allclose(model([prompt]), logits, rtol=0, atol=1e-3)
    assert prompt + model.generate(prompt, 30, temperature=0).tolist() == text[0].tolist()


@pytest.mark.pretrained
def test_smollm2_gives_the_logits_and_the_text_of_transformers():
    import torch
    import transformers

    script = example("smollm2")
    model, tokenizer = script["load"]()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        script["REPOSITORY"], dtype=torch.float32
    ).eval()
    prompt = tokenizer.encode(script["CHAT"].format("Why do lighthouses flash?")).ids
    with torch.no_grad():
        logits = theirs(torch.tensor([prompt])).logits.numpy()
        text = theirs.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)

    np.testing.assert_allclose(model([prompt]), logits, rtol=0, atol=1e-3)
    ids = model.generate(prompt, 20, temperature=0, stop=script["END"], context=script["CONTEXT"])
    assert prompt + ids.tolist() == text[0].tolist()
