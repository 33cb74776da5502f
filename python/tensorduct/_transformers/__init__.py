"""`from_pretrained` for transformers, which the stand-in for diffusers uses too."""
