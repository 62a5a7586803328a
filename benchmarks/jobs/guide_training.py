"""The training of docs/guide-slow-job.md: a ResNet-18, on images that are blurred as they load."""

import numpy as np
import torch
import torchvision
from scipy.ndimage import gaussian_filter


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 128 * 100

    def __getitem__(self, index):
        image = np.full((3, 128, 128), index % 10, np.float32)
        image = gaussian_filter(image, sigma=(0, 2, 2))
        return image, index % 10


model = torchvision.models.resnet18(num_classes=10).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(Images(), batch_size=128, num_workers=0, pin_memory=True)
for images, labels in loader:
    loss = torch.nn.functional.cross_entropy(model(images.cuda()), labels.cuda())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")
