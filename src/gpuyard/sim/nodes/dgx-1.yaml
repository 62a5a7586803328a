# Eight V100 in a cube mesh of NVLinks, where the order of ranks matters. No MIG.
version: v1
name: dgx-1
gpus:
  - {model: v100, count: 8}
topology: |2
       GPU0 GPU1 GPU2 GPU3 GPU4 GPU5 GPU6 GPU7 NIC0 NIC1 NIC2 NIC3  CPU Affinity  NUMA Affinity
  GPU0 X    NV1  NV1  NV2  NV2  SYS  SYS  SYS  PIX  PHB  SYS  SYS   0-19,40-59    0
  GPU1 NV1  X    NV2  NV1  SYS  NV2  SYS  SYS  PIX  PHB  SYS  SYS   0-19,40-59    0
  GPU2 NV1  NV2  X    NV2  SYS  SYS  NV1  SYS  PHB  PIX  SYS  SYS   0-19,40-59    0
  GPU3 NV2  NV1  NV2  X    SYS  SYS  SYS  NV1  PHB  PIX  SYS  SYS   0-19,40-59    0
  GPU4 NV2  SYS  SYS  SYS  X    NV1  NV1  NV2  SYS  SYS  PIX  PHB   20-39,60-79   1
  GPU5 SYS  NV2  SYS  SYS  NV1  X    NV2  NV1  SYS  SYS  PIX  PHB   20-39,60-79   1
  GPU6 SYS  SYS  NV1  SYS  NV1  NV2  X    NV2  SYS  SYS  PHB  PIX   20-39,60-79   1
  GPU7 SYS  SYS  SYS  NV1  NV2  NV1  NV2  X    SYS  SYS  PHB  PIX   20-39,60-79   1
  NIC0 PIX  PIX  PHB  PHB  SYS  SYS  SYS  SYS  X    PHB  SYS  SYS
  NIC1 PHB  PHB  PIX  PIX  SYS  SYS  SYS  SYS  PHB  X    SYS  SYS
  NIC2 SYS  SYS  SYS  SYS  PIX  PIX  PHB  PHB  SYS  SYS  X    PHB
  NIC3 SYS  SYS  SYS  SYS  PHB  PHB  PIX  PIX  SYS  SYS  PHB  X

  NIC Legend:
    NIC0: mlx5_0
    NIC1: mlx5_1
    NIC2: mlx5_2
    NIC3: mlx5_3
