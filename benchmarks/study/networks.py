"""The networks that the study and the saliency benchmark train."""

import itertools
import math

from flax import nnx


class MLP(nnx.Module):
    def __init__(self, widths, rngs, dropout=0.0, activation=nnx.relu):
        self.layers = nnx.List([nnx.Linear(a, b, rngs=rngs) for a, b in itertools.pairwise(widths)])
        self.dropout, self.activation = nnx.Dropout(dropout, rngs=rngs), activation

    def __call__(self, x):
        *hidden, last = self.layers
        for layer in hidden:
            x = self.dropout(self.activation(layer(x)))
        return last(x)


class CNN(nnx.Module):
    """Two strided convolutions with BatchNorm, for square images that come as rows of pixels."""

    def __init__(self, pixels, width, classes, rngs, dropout=0.0):
        self.side = math.isqrt(pixels)
        self.convs = nnx.List([nnx.Conv(a, b, (3, 3), 2, rngs=rngs) for a, b in ((1, width), (width, 2 * width))])
        self.norms = nnx.List([nnx.BatchNorm(each, momentum=0.9, rngs=rngs) for each in (width, 2 * width)])
        self.out = nnx.Linear(math.ceil(self.side / 4) ** 2 * 2 * width, classes, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x):
        x = x.reshape(-1, self.side, self.side, 1)
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = nnx.relu(norm(conv(x)))
        return self.out(self.dropout(x.reshape(len(x), -1)))
