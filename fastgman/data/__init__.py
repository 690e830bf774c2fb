"""Images in: files and arrays become uint8 [n, C, H, W]."""
