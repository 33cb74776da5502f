"""Fill a PyTorch model from a safetensors file, on the GPU if there is one."""

import tempfile

import torch
from safetensors.torch import save_model

import tensorduct

device = "cuda" if torch.cuda.is_available() else "cpu"
trained = torch.nn.TransformerEncoderLayer(512, 8).to(device).eval()
model = torch.nn.TransformerEncoderLayer(512, 8).to(device).eval()

with tempfile.TemporaryDirectory() as folder:
    save_model(trained, f"{folder}/model.safetensors")

    # Into the model's own memory, in the background.
    future = tensorduct.load_into_async(folder, model)
    batch = torch.randn(4, 2, 512, device=device)
    future.result()
    print(future.report)

    # Or as new tensors, whole or in part.
    tensors = tensorduct.load(folder, device)
    with tensorduct.open(folder, device) as checkpoint:
        columns = checkpoint["linear1.weight"][:, :128]

assert torch.equal(columns, tensors["linear1.weight"][:, :128])
assert torch.equal(model(batch), trained(batch))
print("the outputs are equal")
