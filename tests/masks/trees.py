import numpy as np


def weights(shapes, seed=0):
    """A flat tree of random float32 arrays."""
    rng = np.random.default_rng(seed)
    return {path: rng.standard_normal(shape, np.float32) for path, shape in shapes.items()}


def model():
    return weights(
        {
            "Dense_0/bias": (4,),
            "Dense_0/kernel": (8, 4),
            "Dense_1/kernel": (8, 4),
            "Embed_0/embedding": (8, 4),
            "LayerNorm_0/scale": (8, 4),
            "mixer/a": (8, 4),
        }
    )


def kept(masks):
    return {path: int(np.sum(np.asarray(mask))) for path, mask in masks.items()}
