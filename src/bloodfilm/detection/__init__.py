"""Cell detection, scale estimation, image quality and caption masking."""
