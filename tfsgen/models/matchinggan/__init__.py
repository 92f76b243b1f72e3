"""MatchingGAN: new images of a class, by matching and fusing a few of them."""
