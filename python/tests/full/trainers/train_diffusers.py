"""A diffusion model under Accelerate, in bfloat16 with accumulation, clipping and an EMA."""

import common
import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DModel
from diffusers.training_utils import EMAModel

torch.manual_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2)
unet = UNet2DModel(
    sample_size=8,
    layers_per_block=1,
    block_out_channels=(8, 16),
    norm_num_groups=4,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
unet.conv_in.register_forward_pre_hook(lambda _, args: common.unit_length(args[0], 1))
ema, scheduler = EMAModel(unet.parameters()), DDPMScheduler()
unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), lr=1e-3))

for step in range(common.STEPS):
    total = 0.0
    for part in range(2):
        noise, times = torch.randn(2, 3, 8, 8), torch.randint(1000, (2,))
        noisy = scheduler.add_noise(torch.rand(2, 3, 8, 8), noise, times)
        if (step, part) == (common.BAD_STEP, 0):
            noisy[1] = 0
        with accelerator.accumulate(unet):
            loss = torch.nn.functional.mse_loss(unet(noisy, times).sample.float(), noise)
            total += loss.item() / 2
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(unet.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    ema.step(unet.parameters())
    common.log(step, total, norm)
