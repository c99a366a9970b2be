"""A network with every kind of layer that the cnn recipe promises, as a config's model_script."""

import torch
from torch import nn


def block(inputs, outputs, activation=nn.ReLU, **options):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, **{"kernel_size": 3, "padding": 1} | options), nn.BatchNorm2d(outputs), activation()
    )


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.pool = block(3, 16, stride=(2, 1), padding=(0, 2)), nn.MaxPool2d(3, 2, 1)
        self.grouped, self.depthwise = block(16, 16, nn.Identity, groups=4), block(16, 16, nn.ReLU6, groups=16)
        self.dilated, self.odd = block(16, 8, dilation=2, padding=2), block(24, 32, nn.Softplus)
        self.head = nn.Sequential(
            nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)
        )

    def forward(self, x):
        x = self.pool(self.stem(x))
        x = torch.relu(x + self.grouped(x))
        return self.head(self.odd(torch.cat([self.depthwise(x), self.dilated(x)], 1)))


@torch.no_grad()
def load(path):
    torch.manual_seed(0)
    model = Everything()
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.uniform_(0.3, 2), layer.bias.normal_(std=0.3)
    model.depthwise[1].weight[:3], model.depthwise[1].bias[:3] = 1e-9, 1
    model.head[-1].weight.mul_(10)
    for _ in range(30):
        model(torch.randn(8, 3, 33, 30))
    return model.eval()
