"""A vision transformer under DDP, trained with timm's optimizer, clipping, loss and EMA."""

from types import SimpleNamespace

import common
import timm
import torch
from timm import utils
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import create_optimizer_v2

job = SimpleNamespace(device="cpu", dist_backend="gloo")
utils.init_distributed_device(job)
utils.random_seed(0, job.rank)
model = timm.create_model("test_vit", img_size=32, num_classes=10, depth=2, drop_path_rate=0.1)
model.patch_embed.register_forward_pre_hook(lambda _, args: common.unit_length(args[0], 1))
optimizer = create_optimizer_v2(model, "lamb", lr=1e-3, weight_decay=0.05)
ema, criterion = utils.ModelEmaV3(model), LabelSmoothingCrossEntropy()
model = torch.nn.parallel.DistributedDataParallel(model)

for step in range(common.STEPS):
    images, labels = torch.randn(4, 3, 32, 32), torch.randint(10, (4,))
    if (step, job.rank) == (common.BAD_STEP, 1):
        images[2] = 0
    with torch.autocast("cpu", torch.bfloat16):
        loss = criterion(model(images).float(), labels)
    optimizer.zero_grad()
    loss.backward()
    norm = torch.cat([it.grad.flatten() for it in model.parameters()]).norm()
    utils.dispatch_clip_grad(model.parameters(), 0.1)
    optimizer.step()
    ema.update(model, step=step)
    common.log(step, utils.reduce_tensor(loss.data, job.world_size), norm)
torch.distributed.barrier()
