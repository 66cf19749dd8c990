"""A diffusers pipeline draws small images with a UNet."""

import reporting
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

IMAGES = 16
DEFAULT_DENOISING_STEPS = 50

model = UNet2DModel(
    sample_size=32,
    block_out_channels=(32, 64),
    layers_per_block=1,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
pipeline = DDIMPipeline(model, DDIMScheduler())
images = []
with reporting.loop(lambda: len(images) / IMAGES):
    for _ in range(IMAGES):
        images.append(pipeline(output_type="np").images)
reporting.report(images, denoising_steps=IMAGES * DEFAULT_DENOISING_STEPS, images=IMAGES)
