"""Lets a server start on a plain CPU: two packages that it imports, and never calls, are made up.

One operator of SGLang's gets a stand-in: the hash behind seeded sampling.
"""

import importlib.abc
import importlib.machinery
import sys
import types


class Placeholder(type):
    """A class that has any attribute, and gives itself when it is called."""

    def __getattr__(cls, name):
        return placeholder(name)

    def __call__(cls, *_, **__):
        return cls


def placeholder(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Placeholder(name, (), {})


def seeded_bits(seeds, positions, columns):
    import torch

    pairs = zip(seeds.tolist(), positions.tolist(), strict=True)
    generators = (torch.Generator().manual_seed(hash(pair)) for pair in pairs)
    return torch.stack([torch.randint(2**32, columns.shape, generator=g) for g in generators])


class MadeUp(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, *_):
        made_up = name.split(".")[0] in ("sgl_kernel", "torchvision")
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if made_up else None

    def exec_module(self, module):
        module.__getattr__ = placeholder
        if module.__name__ == "sgl_kernel":
            import torch

            torch.ops.sgl_kernel.murmur_hash32_cpu = types.SimpleNamespace(default=seeded_bits)


sys.meta_path.append(MadeUp())
