"""Reading and writing the folders of `torch.distributed.checkpoint`."""
