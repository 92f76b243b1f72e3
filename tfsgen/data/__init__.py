"""Sources, class splits, the uint8 cache, episodes and augmentation."""
