"""Adam with its moments on disk. While it steps one block, it reads the next and writes the last.

usage: python adam_on_disk.py SWAP_FILE [DEVICE]
"""

import sys
from collections.abc import Iterable

import torch

import tensorduct


class DiskAdam:
    """Holds three blocks of moments in memory, however large the model. Parameters are float32."""

    def __init__(
        self,
        parameters: Iterable[torch.Tensor],
        path: str,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        block_elements: int = 1 << 22,
    ) -> None:
        self.lr, self.betas, self.steps = lr, betas, 0
        self.blocks = []  # a parameter, a slice of it, and the offset of that slice's moments
        end = 0
        for parameter in parameters:
            for first in range(0, parameter.numel(), block_elements):
                count = min(block_elements, parameter.numel() - first)
                self.blocks.append((parameter, slice(first, first + count), end))
                end += -(-8 * count // 4096) * 4096  # whole pages stay out of the page cache
        self.file = tensorduct.File(path, "w+")
        self.file.truncate(end)  # moments start as zeros
        device = self.blocks[0][0].device
        if device.type == "cpu":  # aligned, so that the disk reaches it without a copy
            memory = torch.from_numpy(tensorduct.pinned_buffer(3 * 8 * block_elements))
        else:
            memory = torch.empty(3 * 8 * block_elements, dtype=torch.uint8, device=device)
        tensorduct.register_buffer(memory)  # for GPUDirect Storage, where there is any
        self.buffers = memory.view(torch.float32).view(3, -1)

    def _place(self, index: int) -> tuple[torch.Tensor, int]:
        """A block's moments in memory, and in the file."""
        _, part, offset = self.blocks[index]
        return self.buffers[index % 3, : 2 * (part.stop - part.start)], offset

    def _update(self, index: int) -> None:
        parameter, part, _ = self.blocks[index]
        if parameter.grad is None:
            return
        gradient = parameter.grad.reshape(-1)[part]
        mean, square = self._place(index)[0].chunk(2)
        mean.lerp_(gradient, 1 - self.betas[0])
        square.mul_(self.betas[1]).addcmul_(gradient, gradient, value=1 - self.betas[1])
        scale = (square.sqrt() / (1 - self.betas[1] ** self.steps) ** 0.5).add_(1e-8)
        rate = self.lr / (1 - self.betas[0] ** self.steps)
        parameter.view(-1)[part].addcdiv_(mean, scale, value=-rate)

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        reading = self.file.read_async(*self._place(0))
        writes: list[tensorduct.Future[int]] = []
        for index in range(len(self.blocks)):
            reading.result()
            if index >= 2:
                writes[index - 2].result()  # its buffer is the next block's
            if index + 1 < len(self.blocks):
                reading = self.file.read_async(*self._place(index + 1))
            self._update(index)
            writes.append(self.file.write_async(*self._place(index)))  # after the update's kernels
        for write in writes[-2:]:
            write.result()

    def close(self) -> None:
        self.file.close()
        tensorduct.unregister_buffer(self.buffers)


def main(path: str, device: str = "cpu") -> None:
    def new_model() -> torch.nn.Module:
        torch.manual_seed(0)
        layers = torch.nn.Linear(300, 1000), torch.nn.Tanh(), torch.nn.Linear(1000, 300)
        return torch.nn.Sequential(*layers).to(device)

    model, twin = new_model(), new_model()
    on_disk = DiskAdam(model.parameters(), path, block_elements=1 << 16)
    in_memory = torch.optim.Adam(twin.parameters(), foreach=False)
    for step in range(1, 11):
        inputs = torch.randn(16, 300, device=device)
        for each, optimizer in (twin, in_memory), (model, on_disk):
            each.zero_grad()
            loss = (each(inputs) - inputs).square().mean()
            loss.backward()
            optimizer.step()
        print(f"step {step}: loss {loss.item():.6f}")
    on_disk.close()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    print("the weights equal those of torch.optim.Adam")


if __name__ == "__main__":
    main(*sys.argv[1:])
