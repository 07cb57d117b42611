"""Forecasts hourly demand for power in bfloat16. Nothing overflows, but the loss stalls near 0.4.

Run Ulpscope: Profile Precision to see why. With the line that it names in float32, the loss falls
below 0.02.
"""

import argparse
import math

import torch
from torch import Tensor, nn

DAY, WEEK, YEAR = 24, 168, 8760  # hours


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rates", 2 * math.pi / torch.tensor([DAY / 2, DAY, WEEK, YEAR]))
        self.body = nn.Sequential(nn.Linear(9, 48), nn.GELU(), nn.Linear(48, 48), nn.GELU())
        self.head = nn.Linear(48, 1)

    def forward(self, hour: Tensor, temperature: Tensor) -> Tensor:
        angles = hour * self.rates
        features = torch.cat([angles.sin(), angles.cos(), temperature], dim=-1)
        hidden = self.body(features)
        return self.head(hidden)


def next_batch(size: int) -> tuple[Tensor, Tensor, Tensor]:
    hour, temperature = YEAR * torch.rand(size, 1), torch.randn(size, 1)
    daily, weekly = (torch.sin(2 * math.pi * hour / period) for period in (DAY, WEEK))
    demand = daily + 0.4 * weekly + 0.3 * temperature.abs() + 0.1 * torch.randn(size, 1)
    return hour, temperature, demand


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = Forecaster()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for step in range(args.steps):
        hour, temperature, demand = next_batch(128)
        hour = hour.to(torch.bfloat16)
        temperature = temperature.to(torch.bfloat16)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            forecast = model(hour, temperature)
        loss = nn.functional.mse_loss(forecast.float(), demand)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if (step + 1) % 50 == 0:
            print(f"step {step} loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
