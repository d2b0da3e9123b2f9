from ulens_fast.files.weights import files_fingerprint
from ulens_fast.models.checkpoints import checkpoint_fingerprint


def test_every_part_of_a_split_gguf_file_counts(tmp_path):
    first, second = (tmp_path / f"m-0000{part}-of-00002.gguf" for part in (1, 2))
    first.write_bytes(b"header"), second.write_bytes(bytes(2**20))
    before = files_fingerprint(first)
    second.write_bytes(bytes(2**19) + b"\1" * 2**13 + bytes(2**19 - 2**13))
    assert files_fingerprint(first) != before


def test_a_checkpoint_is_known_by_its_weights_in_a_folder_or_in_the_hubs_cache(tmp_path):
    repository, commit = tmp_path / "models--org--name", "0" * 40
    (folder := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    (folder / "config.json").write_text("{}")
    seen = set()
    for weights in (b"first", b"other"):
        (folder / "model.safetensors").write_bytes(weights)
        seen |= {checkpoint_fingerprint(n, None, str(tmp_path)) for n in ("org/name", str(folder))}
    assert len(seen - {None}) == len(seen) == 2
    assert checkpoint_fingerprint("s3://bucket/model", None, None) is None
