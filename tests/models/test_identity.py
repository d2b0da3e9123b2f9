"""One checkpoint has one identity in memory and in its files, and other weights have another."""

import copy
import dataclasses
import json
import re

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import released, tiny
from ulens_fast.core.identity import Identity, why_differ
from ulens_fast.models.anatomy import Anatomy
from ulens_fast.models.identity import identity_of, name_of
from ulens_fast.models.loading import checkpoint_folder, identity_of_checkpoint

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def in_memory(model):
    return identity_of(Anatomy.of(model))


def in_files(folder, quantization="none"):
    return identity_of_checkpoint(str(folder), folder, tiny.DEPTH, quantization)


def trained(model, pattern, size=0.02):
    model, random = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if re.search(pattern, name):
            weight.data += size * torch.randn(weight.shape, generator=random)
    return model


def test_the_name_of_some_weights_never_changes():
    assert in_memory(released.model()) == ("s.9d95ce096ccb-0fa62e.1d1f24b4-6f3bce.e147c0dd", "none")


@pytest.mark.parametrize("architecture", tiny.CONFIGS)
def test_a_checkpoint_is_one_model_in_memory_and_in_files_in_any_dtype(architecture, tmp_path):
    model = tiny.model(architecture)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    copies = [in_files(tmp_path)]
    copies += [in_memory(type(model).from_pretrained(tmp_path, dtype=dtype)) for dtype in DTYPES]
    other = in_memory(trained(model, r"\.[23]\..*(attn|attention)"))
    for one in copies:
        assert [why_differ(one, another) for another in copies] == [None] * 4
        assert "its weights are" in why_differ(one, other)


@given(st.integers(0, 2**32), st.sampled_from([1e-5, 1e-4, 0.02, 30]), st.sampled_from(DTYPES))
def test_no_rounding_makes_other_weights_of_a_checkpoint(seed, scale, saved_as):
    random = torch.Generator().manual_seed(seed)
    saved = {f"layers.{n}.w": scale * torch.randn(128, 128, generator=random) for n in range(2)}
    saved = {name: tensor.to(saved_as) for name, tensor in saved.items()}
    loads = [{name: tensor.to(dtype) for name, tensor in saved.items()} for dtype in DTYPES]
    loads.append({**loads[1], "layers.0.w": loads[0]["layers.0.w"]})  # a part kept in float32
    names = [Identity(name_of(tensors, 2)) for tensors in loads]
    assert not any(why_differ(one, other) for one in names for other in names)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("part", ["layers.3.self_attn.v_proj", "model.norm", "lm_head", "embed"])
def test_training_any_one_part_shows_against_the_files(model, tmp_path, dtype, part):
    model.bfloat16().save_pretrained(tmp_path)
    assert why_differ(in_files(tmp_path), in_memory(model.to(dtype))) is None
    assert why_differ(in_files(tmp_path), in_memory(trained(model, part, 0.01).bfloat16()))


@pytest.mark.parametrize("part", ["lm_head", "embed_tokens"])
def test_a_new_head_or_new_embeddings_show_in_any_layout(model, part):
    other = trained(model, part)
    other.resize_token_embeddings(tiny.VOCABULARY + 8, mean_resizing=False)
    assert why_differ(in_memory(model), in_memory(other))
    tied = tiny.model(tie_word_embeddings=True)
    untied = copy.deepcopy(tied)
    untied.lm_head.weight = torch.nn.Parameter(tied.lm_head.weight.clone())
    assert why_differ(in_memory(tied), in_memory(untied)) is None
    assert why_differ(in_memory(tied), in_memory(trained(untied, part)))


def test_shards_with_no_index_are_read(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    (tmp_path / "model.safetensors.index.json").unlink()
    assert in_files(tmp_path) == in_memory(model)


def test_mistrals_own_format_is_the_same_model(tmp_path):
    def save(model, folder):
        names = {"self_attn.([qkvo])_proj": r"attention.w\1", "mlp.(.)\\w+": r"feed_forward.w\1"}
        tensors = {}
        for name, tensor in model.state_dict().items():
            if re.search("[qk]_proj", name):  # it interleaves the halves of each rotary head
                tensor = tensor.view(-1, 2, 8, tiny.WIDTH).transpose(1, 2).reshape(tensor.shape)
            for pattern, own in names.items():
                name = re.sub(pattern, own, name)
            tensors[name.removeprefix("model.")] = tensor.contiguous()
        folder.mkdir()
        safetensors.torch.save_file(tensors, folder / "consolidated.safetensors")
        return in_files(folder)

    model = tiny.model("mistral")
    assert why_differ(in_memory(model), save(model, tmp_path / "same")) is None
    assert why_differ(in_memory(model), save(trained(model, "q_proj"), tmp_path / "other"))


def test_what_else_a_folder_holds_does_not_count(model, tmp_path):
    tensors = model.state_dict()
    drafter = {f"model.layers.{tiny.DEPTH}.mlp.up_proj.weight": torch.randn(4, 4)}
    torch.save(tensors | drafter, tmp_path / "pytorch_model.bin")
    tiny.space().save(tmp_path / "space.safetensors")
    index = {"weight_map": {"w": "model-00001-of-00002.safetensors"}}  # which was not downloaded
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert why_differ(in_memory(model), in_files(tmp_path)) is None


def test_a_quantized_checkpoint_is_known_in_any_packing(model, tmp_path):
    def save(model):
        tensors = {
            name: (100 * tensor).to(torch.int8) if "proj" in name else tensor
            for name, tensor in model.state_dict().items()
        }
        safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
        return in_files(tmp_path, "gptq-8bit")

    model.config.quantization_config = {"quant_method": "gptq", "bits": 8}
    packed = save(model)
    assert why_differ(in_memory(model), packed) is None
    assert why_differ(in_memory(model), save(trained(model, ".")))
    assert why_differ(packed, save(trained(model, "v_proj")))


def test_scales_tell_apart_quantized_tunes_that_share_their_embeddings(model):
    def name(model, packed_by):
        tensors = dict(model.state_dict())
        for key in [key for key in tensors if "proj" in key]:
            tensors[f"{key}_scale"] = tensors[key].abs().amax(1, keepdim=True)
        return Identity(name_of(tensors, tiny.DEPTH, packed_by))

    assert why_differ(name(model, "transformers"), name(model, "files")) is None
    assert why_differ(name(model, "transformers"), name(trained(model, "v_proj"), "files"))


def test_compiling_a_part_leaves_the_model_the_same(model):
    before = in_memory(model)
    model.lm_head = torch.compile(model.lm_head)
    model.model.layers[0] = torch.compile(model.model.layers[0])
    anatomy = dataclasses.replace(Anatomy.of(tiny.model()), model=model)
    assert identity_of(anatomy) == before


def test_each_adapter_is_another_model(model):
    base, adapted = in_memory(model), tiny.with_adapters(model)
    first = in_memory(adapted)
    adapted.set_adapter("other")
    assert why_differ(base, first) and why_differ(first, in_memory(adapted))


def test_only_the_adapters_that_act_count_and_not_by_their_names(model, tmp_path):
    from peft import PeftModel

    base, adapted = in_memory(model), tiny.with_adapters(tiny.model())
    with adapted.disable_adapter():
        assert in_memory(adapted) == base
    adapted.save_pretrained(tmp_path, selected_adapters=["default"])
    assert in_memory(PeftModel.from_pretrained(model, tmp_path, "mine")) == in_memory(adapted)


def test_only_a_sample_of_a_large_checkpoint_is_read():
    """Each of these would take 4 TB to read."""
    huge = torch.randn(1, 2**20).expand(2**20, -1)
    assert name_of({f"layers.{n}.w": huge for n in range(4)}, 4).startswith("s.")


def test_a_hub_model_is_found_in_the_cache_and_one_with_no_files_is_unknown(model, tmp_path):
    repository, commit = tmp_path / "models--org--name", "0" * 40
    model.save_pretrained(folder := repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    for name in ("org/name", str(folder)):
        assert in_files(checkpoint_folder(name, None, str(tmp_path))) == in_memory(model)
    assert checkpoint_folder("s3://bucket/model", None, None) is None
    (folder / "model.safetensors").write_bytes(b"damaged")
    for unread in (in_files(None), in_files(folder)):
        assert "its weights are unknown" in why_differ(in_memory(model), unread)
    assert why_differ(in_files(None), in_files(folder))
