"""Trains GPT-2 on random text at batch 8 of 512 tokens, and prints each step."""

from itertools import count

import torch
import transformers

with torch.device("cuda"):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).train()
    text = torch.randint(0, 50257, (8, 512))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
for step in count():
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(text, labels=text).loss
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}", flush=True)
