"""PyTorch and Keras programs for `diff`. Each variant creates one recording, in the listed order.

Usage: diff_programs.py ADDRESS VARIANT...
"""

import functools
import math
import sys

import numpy as np

STEP_COUNT = 3
RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(size=(4, 6, 8)).astype(np.float32)
LABELS = RANDOM.normal(size=(4, 6, 1)).astype(np.float32)
KERNELS = [RANDOM.normal(size=shape).astype(np.float32) for shape in ((8, 5), (5, 1))]


def train_torch(address, build_model, step_count=STEP_COUNT, log_metric=False):
    import torch

    from tfdbg_broker.probe.torch import attach

    torch.manual_seed(0)
    model = build_model(torch)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    features, labels = torch.tensor(FEATURES), torch.tensor(LABELS)
    with attach(address, model=model):
        for _ in range(step_count):
            # Free memory with new contents, so that the allocator reuses it for the step's scratch outputs.
            for exponent in range(4, 18):
                np.random.default_rng().random(2**exponent, np.float32)
            optimizer.zero_grad()
            predictions = model(features)
            if log_metric:
                (predictions - labels).abs().mean()  # metric
            loss = (predictions - labels).square().mean()
            loss.backward()
            optimizer.step()


def build_perceptron(torch, dropout=0.0, activation="Tanh", scale=1.0, compiled=False):
    class Perceptron(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.head = torch.nn.Linear(8, 5, bias=False), torch.nn.Linear(5, 1, bias=False)
            self.activation, self.dropout = getattr(torch.nn, activation)(), torch.nn.Dropout(dropout)
            for layer, kernel in zip((self.hidden, self.head), KERNELS, strict=True):
                layer.weight.data = torch.tensor(kernel.T.copy())

        def forward(self, x):
            hidden = self.hidden(x)
            hidden = self.activation(hidden)  # activation
            hidden = self.dropout(hidden)  # dropout
            hidden = hidden * scale  # scale
            return self.head(hidden)

    model = Perceptron()
    if compiled:
        model.compile()
    return model


def build_attention(torch, fused=False, scale=1.0):
    class Attention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.projection, self.head = torch.nn.Linear(8, 24), torch.nn.Linear(8, 1)

        def forward(self, x):
            query, key, value = (
                projection.view(4, 6, 2, 4).transpose(1, 2) for projection in self.projection(x).chunk(3, -1)
            )
            if fused:
                attended = torch.nn.functional.scaled_dot_product_attention(query, key, value)  # fused
            else:
                scores = query @ key.transpose(-2, -1) * scale / math.sqrt(4)  # scores
                attended = scores.softmax(-1) @ value  # softmax
            return self.head(attended.transpose(1, 2).reshape(4, 6, 8))

    return Attention()


def build_scratch_model(torch):
    class ScratchModel(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(8, 8, batch_first=True)
            self.rrelu = torch.nn.RReLU().eval()
            self.bag = torch.nn.EmbeddingBag(10, 1, mode="sum")

        def forward(self, x):
            hidden = self.rrelu(self.lstm(x)[0])
            hidden = torch.nn.functional.logsigmoid(torch.nn.functional.rrelu(hidden, training=True))
            output = hidden.new_empty(4, 6, 8)
            output[..., :3] = hidden[..., :3]
            output[..., 3:] = hidden[..., 3:]
            targets, lengths = torch.ones(6, 2, dtype=torch.long), [2, 1, 2, 1, 2, 1]
            alignment = torch.nn.functional.ctc_loss(output.log_softmax(-1), targets, [4, 3] * 3, lengths)
            return output.mean(-1, keepdim=True) + alignment + self.bag(targets)

    return ScratchModel()


def build_encoder(torch, need_weights=False):
    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(
                torch.nn.MultiheadAttention(8, 2, batch_first=True) for _ in range(2)
            )

        def forward(self, x):
            for layer in self.layers:
                x = x + layer(x, x, x, need_weights=need_weights)[0]  # multi-head
            return x.mean(-1, keepdim=True)

    return Encoder()


def train_keras(address, activation="tanh", dropout=0.0, jit_compile=False):
    import keras

    from tfdbg_broker.probe.keras import DebugCallback

    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    hidden, head = keras.layers.Dense(5, activation, use_bias=False), keras.layers.Dense(1, use_bias=False)
    model = keras.Sequential([keras.Input((6, 8)), hidden, keras.layers.Dropout(dropout), head])
    for layer, kernel in zip((hidden, head), KERNELS, strict=True):
        layer.set_weights([kernel])
    model.compile(keras.optimizers.SGD(0.01), "mse", jit_compile=jit_compile)
    callback = DebugCallback(address)
    model.fit(FEATURES, LABELS, epochs=STEP_COUNT, verbose=0, callbacks=[callback], shuffle=False)
    callback.close()


def define_torch_variant(build_model, step_count=STEP_COUNT, log_metric=False, **options):
    build_model = functools.partial(build_model, **options)
    return functools.partial(
        train_torch, build_model=build_model, step_count=step_count, log_metric=log_metric
    )


VARIANTS = {
    "perceptron": define_torch_variant(build_perceptron),
    "perceptron_again": define_torch_variant(build_perceptron),
    "longer": define_torch_variant(build_perceptron, step_count=STEP_COUNT + 2),
    "metric": define_torch_variant(build_perceptron, log_metric=True),
    "dropout": define_torch_variant(build_perceptron, dropout=0.1),
    "relu": define_torch_variant(build_perceptron, activation="ReLU"),
    "scaled": define_torch_variant(build_perceptron, scale=1.01),
    "compiled": define_torch_variant(build_perceptron, compiled=True),
    "eager_attention": define_torch_variant(build_attention),
    "misscaled_attention": define_torch_variant(build_attention, scale=2.0),
    "fused_attention": define_torch_variant(build_attention, fused=True),
    "eager_encoder": define_torch_variant(build_encoder, need_weights=True),
    "fused_encoder": define_torch_variant(build_encoder),
    "scratch": define_torch_variant(build_scratch_model),
    "scratch_again": define_torch_variant(build_scratch_model),
    "keras": train_keras,
    "keras_again": train_keras,
    "keras_dropout": functools.partial(train_keras, dropout=0.1),
    "keras_relu": functools.partial(train_keras, activation="relu"),
    "keras_xla": functools.partial(train_keras, jit_compile=True),
}

if __name__ == "__main__":
    for variant in sys.argv[2:]:
        VARIANTS[variant](sys.argv[1])
