# One RTX PRO 6000 Blackwell, on a grid of 12 units.
version: v1
name: rtx-pro-6000
gpus:
  - {model: rtx-pro-6000, count: 1}
