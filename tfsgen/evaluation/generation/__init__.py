"""A generator beside copies, mixup and classic augmentation of the same inputs."""
