"""The cache of fitted spaces."""

import multiprocessing
import os

import pytest
import torch

from tests.support import released, tiny
from tests.support.fits import fit
from tests.support.tiny import with_adapters
from ulens_fast.fitting import fit as fit_module
from ulens_fast.fitting.fit import Recipe


@pytest.fixture
def fits(monkeypatch):
    made, fit_directions = [], fit_module.fit_directions
    monkeypatch.setattr(
        fit_module, "fit_directions", lambda *args: made.append(1) or fit_directions(*args)
    )
    return made


def key(model, tokenizer=None, **options):
    options = {"words": tiny.WORDS, "corpus": tiny.CORPUS, **options}
    return Recipe.of(model, tokenizer or tiny.tokenizer(), **options).key


def test_the_same_weights_are_fitted_once(fits):
    assert fit(tiny.model()).id == fit(tiny.model()).id
    assert len(fits) == 1


@pytest.mark.parametrize("full", [False, True], ids=["sampled", "full"])
def test_the_first_fit_stays_the_default_and_keeps_its_kind_when_damaged(model, cache, fits, full):
    first = fit(model, full=full)
    assert first.provenance["estimator"] == ("full" if full else "sampled")
    assert fit(model, full=True).provenance["estimator"] == "full"
    assert fit(model).provenance == first.provenance
    assert len(fits) == (1 if full else 2)
    (cache / f"{first.provenance['key']}-{first.block}.safetensors").write_bytes(b"")
    assert fit(model).provenance == first.provenance


@pytest.mark.parametrize(
    ("options", "refits"),
    [
        ({}, "d33fed76d6540558"),
        ({"full": True}, "c14dbf8e7af6c014"),
        ({"exact": True}, "20946225c9e33e36"),
        ({"exact": True, "full": True}, "20946225c9e33e36"),
        ({"blocks": [1, 2]}, "2860ce642855e21f"),
    ],
)
def test_a_fit_has_the_recipe_that_saved_policies_know_it_by(options, refits):
    recipe = Recipe.of(released.model(), tiny.tokenizer(), tiny.WORDS, tiny.CORPUS, **options)
    assert recipe.in_any_dtype == refits


def test_the_key_covers_everything_that_decides_the_basis(model):
    class Shifted:
        unk_token_id = None

        def __call__(self, texts, **_):
            return {"input_ids": [[i + 1 for i in tiny.ids(text)] for text in texts]}

    swapped = {**tiny.WORDS, "third": {"anchors": ["l", "a"], "poles": ["k"]}}
    adapted = with_adapters(tiny.model())
    keys = [
        key(model),
        key(tiny.model(seed=1)),
        key(tiny.model(rope_parameters={"rope_type": "default", "rope_theta": 5.0})),
        key(tiny.model(hidden_act="gelu")),
        key(model, Shifted()),
        key(model, blocks=[1]),
        key(model, blocks=[1, 2]),
        key(model, full=True),
        key(model, exact=True),
        key(model, words=swapped),
        key(model, corpus=tiny.CORPUS[:3]),
        key(adapted),
    ]
    adapted.set_adapter("other")
    keys.append(key(adapted))
    adapted.base_model.model.model.layers[3].mlp.down_proj.scale_layer(2)
    keys.append(key(adapted))
    assert len(set(keys)) == len(keys)


def test_a_slight_change_to_any_one_tensor_changes_the_key():
    model = tiny.model(vocab_size=5000, intermediate_size=1000)  # large enough to be sampled
    keys = {key(model)}
    for weight in model.parameters():
        weight.data *= 1 + 1e-6
        keys.add(key(model))
    assert len(keys) == len(list(model.parameters())) + 1


def test_a_change_to_any_one_expert_changes_the_key():
    model = tiny.model("mixtral", num_local_experts=40)
    keys = {key(model)}
    for expert in model.model.layers[3].mlp.experts.down_proj.data:
        expert *= 1.001
        keys.add(key(model))
    assert len(keys) == 41


def test_the_words_rows_are_covered_in_full():
    model = tiny.model(vocab_size=5000)
    before = key(model)
    model.lm_head.weight.data[tiny.ids("k")[0], 17] += 1e-4
    assert key(model) != before


def test_dtype_and_memory_layout_do_not_change_the_key():
    model = tiny.model(vocab_size=5000).bfloat16()
    before = key(model)
    model.lm_head.weight.data = model.lm_head.weight.data.T.contiguous().T
    assert key(model.float()) == before


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:100], lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda _: b""],
)
def test_a_damaged_entry_is_refitted(model, cache, fits, damage, caplog):
    want = fit(model)
    [entry] = cache.glob("*.safetensors")
    entry.write_bytes(damage(entry.read_bytes()))
    entry.with_suffix(".partial").write_bytes(b"damaged too")
    assert fit(model).id == fit(model).id == want.id
    assert len(fits) == 2
    assert "damaged" in caplog.text


def test_an_entry_under_the_wrong_name_is_not_used(model, cache, caplog):
    other = fit(tiny.model(seed=1))
    other.save(cache / f"{key(model)}-{other.block}.safetensors")
    assert fit(model).provenance["key"] == key(model)
    assert "damaged" in caplog.text


def test_an_unwritable_cache_does_not_stop_the_run(model, cache, caplog):
    cache.write_text("a file where the folder should be")
    assert fit(model).names == tuple(tiny.WORDS)
    assert "could not be cached" in caplog.text


def test_a_failed_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    path = tmp_path / "space.safetensors"
    tiny.space().save(path)
    before = path.read_bytes()

    def disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space left"):
        tiny.space(block=0).save(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def fit_in_step(start, results):
    torch.set_num_threads(1)
    model, made, fit_directions = tiny.model(), [], fit_module.fit_directions
    fit_module.fit_directions = lambda *args: made.append(1) or fit_directions(*args)
    start.wait()
    results.put((fit(model).id, len(made)))


@pytest.mark.launches
def test_two_processes_share_one_fit():
    context = multiprocessing.get_context("spawn")
    start, results = context.Barrier(2), context.Queue()
    workers = [context.Process(target=fit_in_step, args=(start, results)) for _ in range(2)]
    for worker in workers:
        worker.start()
    (first, first_fits), (second, second_fits) = (results.get(timeout=120) for _ in workers)
    for worker in workers:
        worker.join()
    assert first == second
    assert first_fits + second_fits == 1
