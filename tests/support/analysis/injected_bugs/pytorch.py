"""PyTorch models under the probe."""

import contextlib
import math

import numpy as np
import torch
from torch import nn

from tests.support.analysis.injected_bugs import train_each_model
from tfdbg_broker.probe.torch import attach

STEP_COUNT = 6
X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def train_model(address, model, compute_loss, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    with attach(address, model=model):
        for step in range(STEP_COUNT):
            optimizer.zero_grad()
            compute_loss(step).backward()
            optimizer.step()


def bug_entropy_of_a_certain_outcome(address):
    model = nn.Linear(4, 3)

    def compute_loss(step):
        probabilities = model(X * 4**step).softmax(-1)
        logs = probabilities.log()  # culprit: log
        return -(probabilities * logs).sum(-1).mean()

    train_model(address, model, compute_loss)


def bug_root_behind_where(address):
    model = nn.Linear(4, 3)

    def compute_loss(step):
        hidden = model(X) + 8 - 2 * step
        roots = hidden.sqrt()  # culprit: sqrt
        return torch.where(hidden > 0, roots, 0).mean()

    train_model(address, model, compute_loss)


def bug_row_that_is_all_masked(address):
    model = nn.Linear(4, 4)

    def compute_loss(step):
        padding = torch.arange(4) >= 3 - step
        scores = model(X).masked_fill(padding, -math.inf)  # culprit: masked_fill
        return (scores.softmax(-1) * X).sum()

    train_model(address, model, compute_loss)


def bug_angle_of_parallel_vectors(address):
    model = nn.Linear(4, 4)

    def compute_loss(step):
        cosines = torch.cosine_similarity(model(X), X).clamp(-1, 1) + 0.3 * step
        return torch.acos(cosines).mean()  # culprit: acos

    train_model(address, model, compute_loss)


def bug_mean_of_no_positives(address):
    model = nn.Linear(4, 1)

    def compute_loss(step):
        selected = model(X)[X[:, 0] > step - 2]
        return selected.square().mean()  # culprit: mean

    train_model(address, model, compute_loss)


def bug_division_through_a_view(address):
    model = nn.Linear(4, 4)

    def compute_loss(step):
        features = X.clone()
        features[:, 1] /= torch.full((8,), 3.0 - step)  # culprit: div_
        return nn.functional.layer_norm(model(features), (4,)).square().mean()

    train_model(address, model, compute_loss)


def bug_learning_rate_too_high(address):
    model = nn.Sequential(nn.Linear(4, 1))

    def compute_loss(step):
        errors = model(X) - 1
        return errors.square().mean()  # culprit: pow

    train_model(address, model, compute_loss, torch.optim.SGD(model.parameters(), 1e5))


def bug_adam_without_epsilon(address):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters(), eps=0)
    with attach(address, model=model):
        for _ in range(STEP_COUNT):
            optimizer.zero_grad()
            model(X * torch.tensor([1, 1, 1, 0])).square().mean().backward()
            optimizer.step()  # culprit: addcdiv_


def bug_division_by_zero_under_a_scaler(address):
    model = nn.Linear(4, 2, bias=False)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", 4.0)
    with attach(address, model=model) as probe:
        for step in range(STEP_COUNT):
            with probe.run():
                optimizer.zero_grad()
                squares = model(X * (step < 3)).square().sum(-1)
                lengths = squares.sqrt()  # culprit: div
                scaler.scale(lengths.mean()).backward()
                scaler.step(optimizer)
                scaler.update()


def bug_missing_label_masked_too_late(address):
    model = nn.Linear(4, 4)

    def compute_loss(step):
        labels = torch.from_numpy(np.float32([1, 2, 3, 4 if step < 3 else np.nan]))
        return (model(X) - labels).square().nanmean()  # culprit: input

    train_model(address, model, compute_loss)


def bug_root_in_an_accumulated_gradient(address):
    model = nn.Linear(4, 2, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach(address, model=model) as probe:
        for step in range(9):
            with probe.run():
                model(X * (step != 3)).square().sum().sqrt().backward()  # culprit: div
                if step % 3 == 2:
                    optimizer.step()
                    optimizer.zero_grad()


def bug_statistics_that_fail_an_argument_check(address):
    model = nn.Linear(4, 2)

    def compute_loss(step):
        states = X * torch.tensor([1, 1, 1, 3 - step])
        scaled = states / states.abs().amax(0)  # culprit: div
        return -torch.distributions.Categorical(logits=model(scaled)).entropy().mean()

    with contextlib.suppress(ValueError):
        train_model(address, model, compute_loss)


def bug_assertion_without_a_message(address):
    model = nn.Linear(4, 2)

    def compute_loss(step):
        hidden = model((X.abs() + 2 - step).log())  # culprit: log
        assert torch.isfinite(hidden).all()
        return hidden.mean()

    with contextlib.suppress(AssertionError):
        train_model(address, model, compute_loss)


def bug_nan_cast_to_an_index(address):
    model = nn.Embedding(16, 2)

    def compute_loss(step):
        buckets = (X.abs() + 2 - step).sqrt()  # culprit: sqrt
        return model(buckets.long()).mean()

    with contextlib.suppress(IndexError):
        train_model(address, model, compute_loss)


def bug_second_moment_overflow(address):
    model = nn.Linear(4, 2)
    optimizer = torch.optim.RMSprop(model.parameters())
    with attach(address, model=model):
        for step in range(STEP_COUNT):
            optimizer.zero_grad()
            (model(X).sum() * (1e25 if step == 2 else 1)).backward()
            optimizer.step()  # culprit: addcmul_


def bug_adam_on_float16(address):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).half()
    optimizer = torch.optim.Adam(model.parameters())
    with attach(address, model=model):
        for _ in range(STEP_COUNT):
            optimizer.zero_grad()
            (model(X.half()).mean() * 1e-3).backward()
            optimizer.step()  # culprit: addcdiv_


def bug_all_labels_ignored(address):
    model = nn.Linear(4, 3)

    def compute_loss(step):
        labels = torch.where(torch.arange(8) < 3 - step, 1, -100)
        return nn.functional.cross_entropy(model(X), labels)  # culprit: nll_loss_forward

    train_model(address, model, compute_loss)


def bug_all_smoothed_labels_ignored(address):
    model = nn.Linear(4, 3)

    def compute_loss(step):
        labels = torch.where(torch.arange(8) < 3 - step, 1, -100)
        return nn.functional.cross_entropy(model(X), labels, label_smoothing=0.1)  # culprit: nll_loss_forward

    train_model(address, model, compute_loss)


def bug_mean_over_an_empty_mask(address):
    model = nn.Linear(4, 1)

    def compute_loss(step):
        valid = torch.arange(8)[:, None] < 3 - step
        return (model(X).square() * valid).sum() / valid.sum()  # culprit: div

    train_model(address, model, compute_loss)


def bug_repeated_eigenvalues(address):
    model = nn.Linear(4, 3)

    def compute_loss(step):
        hidden = model(X) * (step < STEP_COUNT - 1)
        vectors = torch.linalg.eigh(hidden.T @ hidden).eigenvectors  # culprit: div_
        return (vectors.square() * X[:3, :3]).sum()

    train_model(address, model, compute_loss)


def bug_two_masks_that_cover_a_row(address):
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).self_attn
    inputs, future = X.view(2, 4, 4), torch.ones(4, 4).triu(1).bool()

    def compute_loss(step):
        padding = torch.arange(4) < torch.tensor([[0], [int(step >= 2)]])
        attended, _ = model(inputs, inputs, inputs, padding, attn_mask=future)  # culprit: masked_fill_
        return attended[~padding].square().mean()

    train_model(address, model, compute_loss)


def bug_division_in_a_custom_backward(address):
    class CustomNorm(torch.autograd.Function):
        @staticmethod
        def forward(context, vectors):
            lengths = vectors.norm(dim=-1, keepdim=True)
            context.save_for_backward(vectors, lengths)
            return lengths

        @staticmethod
        def backward(context, gradient):
            vectors, lengths = context.saved_tensors
            return gradient * vectors / lengths  # culprit: div

    model = nn.Linear(4, 2, bias=False)
    train_model(address, model, lambda step: CustomNorm.apply(model(X * (step < 3))).mean())


def bug_nan_loss_in_a_skipped_step(address):
    model = nn.Linear(4, 2)
    optimizer, scaler = torch.optim.Adam(model.parameters(), fused=True), torch.amp.GradScaler("cpu", 4.0)
    with attach(address, model=model):
        for step in range(STEP_COUNT):
            optimizer.zero_grad()
            features = (X.abs() - 9 * (step == 3)).sqrt()  # culprit: sqrt
            scaler.scale(model(features).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()


def healthy_custom_scaler_with_accumulation(address):
    model, scale = nn.Linear(4, 2), 2.0**19
    optimizer = torch.optim.SGD(model.parameters(), 1e-7)
    with attach(address, model=model) as probe:
        for step in range(12):
            with probe.run():
                with torch.autocast("cpu", torch.float16):
                    loss = model(X).float().square().mean()
                (loss * scale).backward()
                if step % 2:
                    if math.isfinite(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()):
                        optimizer.step()
                    scale /= 2
                    optimizer.zero_grad()


def healthy_causal_transformer(address):
    class CausalModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(8))
            self.block = nn.TransformerEncoderLayer(4, 2, 8)

        def forward(self, x):
            attended = ((x @ x.T + self.mask).softmax(-1) @ x).clamp(0, math.inf)
            return self.block(attended, src_mask=self.mask)

    model = CausalModel()
    train_model(
        address, model, lambda step: (model(X) - X).square().mean(), torch.optim.AdamW(model.parameters())
    )


def healthy_grad_scaler(address):
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
    optimizer, scaler = torch.optim.Adam(model.parameters(), fused=True), torch.amp.GradScaler("cpu", 2.0**18)
    with attach(address, model=model):
        for _ in range(2 * STEP_COUNT):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = nn.functional.mse_loss(model(X), X[:, :1])
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()


def healthy_missing_labels(address):
    model, labels = nn.Linear(4, 4), torch.where(X > 1, math.nan, X)

    def compute_loss(step):
        has_label = ~labels.isnan()
        return (model(X)[has_label] - labels[has_label]).square().mean()

    train_model(address, model, compute_loss)


def train_with_seed(model, address):
    torch.manual_seed(0)
    model(address)


if __name__ == "__main__":
    train_each_model(globals(), train_with_seed)
