"""torchvision's and timm's pipelines as ours. Neither library is imported here."""
