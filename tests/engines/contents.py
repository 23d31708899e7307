"""A small model whose contents can be checked over the fake driver, where only copies work."""

import torch

MIB = 1 << 20


def noise(nbytes):
    return torch.randint(0, 256, (nbytes,), dtype=torch.uint8)


class Model(torch.nn.Module):
    """Its small parameter, its buffer and its plain tensor share one segment."""

    def __init__(self):
        super().__init__()
        self.values = {"small": noise(4096), "buffer": noise(4096), "plain": noise(4096)}
        self.values["large"] = noise(24 * MIB)
        self.small = torch.nn.Parameter(self.values["small"].cuda(), requires_grad=False)
        self.register_buffer("buffer", self.values["buffer"].cuda())
        self.plain = self.values["plain"].cuda()
        self.large = torch.nn.Parameter(self.values["large"].cuda(), requires_grad=False)

    def intact(self):
        """The names of the tensors that still hold their first values."""
        return {n for n, value in self.values.items() if torch.equal(getattr(self, n).cpu(), value)}

    def reload_parameters(self):
        for name, parameter in self.named_parameters():
            parameter.copy_(self.values[name])
