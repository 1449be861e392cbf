"""Hardware, streams, transfers, offloading and process tuning. With `kernels`, the only code that names torch.cuda."""
